"""Runs the user's own program in a worker process, and sees to what its end means for the job."""

import atexit
import contextlib
import gc
import logging
import os
import runpy
import sys
import threading
from pathlib import Path
from types import ModuleType

from threadpoolctl import threadpool_limits
from zmq.utils import garbage

from pscluster.common.errors import Ended, InputError, JobFailed
from pscluster.common.host import gpus
from pscluster.common.node import NodeConfig
from pscluster.common.process.crash import Crashed, report
from pscluster.common.protocol.messages import Failed, Shrink, Welcome
from pscluster.common.spec.job import JobSpec
from pscluster.launching import IN_JOB
from pscluster.worker.runtime.session import Session
from pscluster.worker.script.downloads import Downloads
from pscluster.worker.script.missing_line import MissingLine
from pscluster.worker.script.modules import module_file
from pscluster.worker.script.participant import Participant, set_participant
from pscluster.worker.script.seeding import seed_script
from pscluster.worker.script.signals import watch_sigterm

log = logging.getLogger(__name__)

EMPTY_LOOP = (
    "The last training loop has yielded nothing, since the job is past it. Give the variables "
    "that the loop sets a value before it, and divide by max(count, 1)"
)


SET_UP_AGAIN = "it became the chief without what a script sets up only on the main process"


class _Again(Exception):
    """The script must start again, since an exception cannot be resumed. That is not counted as a crash."""

    def __init__(self, reason: str, report: Shrink | None = None) -> None:
        super().__init__(reason)
        self.report = report


class _CutShort(Exception):
    """The script has failed after its training, on a worker that `is_spare`."""


def run_script(session: Session, config: NodeConfig, spec: JobSpec, welcome: Welcome) -> None:
    """Runs it as `python SCRIPT` or `python -m MODULE` would, on the worker's own GPU and threads."""
    path, folder = _locate(spec, config.host)
    _confine(config)
    _free_root_logger()
    atexit.unregister(garbage.gc._atexit)  # The script's exit handlers run while ZeroMQ is still needed.
    seed_script(spec.train.seed if "seed" in spec.train.model_fields_set else welcome.script_seed)
    participant = Participant(session, spec, welcome, watch_sigterm())
    participant.sets_up_as_chief = SET_UP_AGAIN in config.note
    set_participant(participant)
    sys.argv, sys.path[:0] = [str(path), *spec.args], [str(folder)]
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    own_main = sys.modules["__main__"]
    os.environ[IN_JOB] = "1"
    downloads = Downloads(session, config, lambda: bool(participant.loop and participant.loop.view))
    participant.take_host_turn = downloads.take_turn
    missing_line = MissingLine(path, lambda: participant.has_framework)

    def before_joining() -> None:
        missing_line.close()
        downloads.finish(joining=True)

    participant.before_joining = before_joining
    try:
        downloads.begin()
        missing_line.watch()
        failure = _run(path, spec.module, participant, downloads)
        downloads.close()
        if isinstance(failure, Crashed):
            session.raised(str(failure), failure.traceback)
        if isinstance(failure, _Again):
            participant.restart(str(failure), failure.report)
        if failure and participant.is_catching_up and not participant.is_needed:
            log.warning("it cannot catch up, so the job goes on without it: %s", failure)
            raise Ended(1, "it cannot catch up")
        if failure and not participant.has_left_loop:
            participant.fail()
            if isinstance(failure, InputError) and participant.has_peers and participant.steps_done:
                session.report(Failed(str(failure)))  # The others could finish before this process has ended.
            raise failure
        session.begin("finishing" if participant.loop else "starting")
        if not failure:
            threading._shutdown()  # type: ignore[attr-defined]  # Waits for the script's threads.
        atexit._run_exitfuncs()
        sys.modules["__main__"] = own_main
        gc.collect()  # Closes the files that the script left open.
        participant.conclude(session, str(failure or ""), is_cut_short=isinstance(failure, _CutShort))
    finally:
        downloads.close()
        atexit._run_exitfuncs()


def _locate(spec: JobSpec, host: str) -> tuple[Path, Path]:
    """Returns the file to run, and the folder that comes first on `sys.path`. Raises InputError."""
    assert spec.script is not None
    if spec.module:
        for folder in (Path(spec.script).absolute(), Path.cwd()):
            with contextlib.suppress(InputError):
                return Path(module_file(spec.module, str(folder))), folder
        raise InputError(
            f"{host} has no module {spec.module}; install it there, or copy it to the worker's folder"
        )
    for path in (Path(spec.script), Path(Path(spec.script).name).absolute()):
        if path.is_file():
            return path, path.parent
    raise InputError(f"{host} has no {spec.script}; copy it there, or to the worker's folder")


def _run(
    path: Path, module_name: str | None, participant: Participant, downloads: Downloads
) -> Exception | None:
    """Returns how the script has failed, if it has. Its traceback is written by then.

    The script stays the module `__main__` afterwards, since its threads and exit handlers may look there.
    """
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = str(path)
    try:
        try:
            if module_name:  # This is what `python -m` calls. `runpy.run_module` would put `__main__` back.
                runpy._run_module_as_main(module_name)  # type: ignore[attr-defined]
            else:
                exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        finally:
            downloads.finish(joining=False)  # Half of another worker's download may be why it has ended.
    except (Ended, JobFailed):
        raise
    except BaseException as error:
        if isinstance(error, Exception) and participant.was_left_out():
            return _Again("it woke up in a step that the job had taken without it")
        if isinstance(error, InputError):
            return error if (text := participant.reword(str(error))) == str(error) else InputError(text)
        if type(error).__name__ == "OutOfMemoryError" and participant.pass_samples > 1:
            size = participant.pass_samples // 2
            return _Again(
                f"it ran out of memory, and starts again with passes of {size} samples", Shrink(size)
            )
        if isinstance(error, NameError | AttributeError) and participant.lacks_set_up:
            return _Again(f"{SET_UP_AGAIN} ({error})")
        if isinstance(error, Exception) and participant.is_spare:
            log.info("the chief runs the rest of the script, which here has raised %r", error)
            return _CutShort()
        if participant.had_no_batch and isinstance(error, NameError | ArithmeticError | LookupError):
            error.add_note(EMPTY_LOOP)
        if not isinstance(error, SystemExit) or error.code:
            crash = report(error, repeatable=not (participant.loop and participant.loop.between_steps))
            crash.before_joining = participant.loop is None
            return crash
    return None


def _free_root_logger() -> None:
    """Moves our log handler off the root logger, where it would make `logging.basicConfig` do nothing."""
    root, own = logging.getLogger(), logging.getLogger("pscluster")
    own.handlers, own.propagate, root.handlers = [*own.handlers, *root.handlers], False, []


def _confine(config: NodeConfig) -> None:
    """Makes the worker's GPU the script's `cuda:0`. A CPU worker's script sees no GPU."""
    if config.device == "cpu":
        os.environ[gpus.VISIBLE] = ""
    else:
        gpus.confine(int(config.device.removeprefix("cuda:")))
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(name, str(config.threads))
    threadpool_limits(config.threads, user_api="blas")
