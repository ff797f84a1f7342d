"""Runs the user's own program in a worker process, and sees to what its end means for the job."""

import atexit
import gc
import logging
import os
import runpy
import sys
import threading
from pathlib import Path

from threadpoolctl import threadpool_limits
from zmq.utils import garbage

from pscluster.common.crash import report
from pscluster.common.errors import Ended, InputError, JobFailed
from pscluster.common.host import gpus
from pscluster.common.node import NodeConfig
from pscluster.common.protocol.messages import Welcome
from pscluster.common.spec.job import JobSpec
from pscluster.worker.runtime.session import Session
from pscluster.worker.script import participant
from pscluster.worker.script.seeding import seed_script


def run_script(session: Session, config: NodeConfig, spec: JobSpec, welcome: Welcome) -> None:
    """As `python SCRIPT ARGS...` would, on the worker's own GPU and within its thread budget."""
    assert spec.script is not None
    path = next(
        (p for p in (Path(spec.script), Path(Path(spec.script).name).absolute()) if p.is_file()), None
    )
    if path is None:
        raise InputError(f"{config.host} has no {spec.script}; copy it there, or to the worker's folder")
    _confine(config)
    _free_root_logger()
    atexit.unregister(garbage.gc._atexit)  # The script's exit handlers run while ZeroMQ is still needed.
    seed_script(spec.train.seed if "seed" in spec.train.model_fields_set else welcome.script_seed)
    place = participant.launched = participant.Place(session, spec, welcome)
    sys.argv, sys.path[:0] = [str(path), *spec.args], [str(path.parent)]
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        failure = _run(path, place)
        if failure and not (place.done or place.broke_off):
            raise failure
        place.session.begin("finishing" if place.model else "starting")
        if not failure:
            threading._shutdown()  # type: ignore[attr-defined]  # Waits for the script's threads.
        atexit._run_exitfuncs()
        gc.collect()  # Closes the files that the script left open.
        place.conclude(session, str(failure or ""))
    finally:
        atexit._run_exitfuncs()


def _run(path: Path, place: participant.Place) -> Exception | None:
    """Returns how the script has failed, if it has. Its traceback is written by then."""
    try:
        runpy.run_path(str(path), run_name="__main__")
    except (Ended, JobFailed):
        raise
    except InputError as error:
        return error
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            return report(error, repeatable=not place.between_steps)
    return None


def _free_root_logger() -> None:
    """With a handler there already, a script's `logging.basicConfig` would do nothing."""
    root, own = logging.getLogger(), logging.getLogger("pscluster")
    own.handlers, own.propagate, root.handlers = [*own.handlers, *root.handlers], False, []


def _confine(config: NodeConfig) -> None:
    """The worker's GPU becomes the script's `cuda:0`, and a CPU worker sees none."""
    if config.device == "cpu":
        os.environ[gpus.VISIBLE] = ""
    else:
        gpus.confine(int(config.device.removeprefix("cuda:")))
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(name, str(config.threads))
    threadpool_limits(config.threads, user_api="blas")
