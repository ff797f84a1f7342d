"""A worker process: it learns the job from the coordinator, and runs the layer engine or a script."""

import sys

from pscluster.common import trace
from pscluster.common.errors import InputError
from pscluster.common.node import NodeConfig, OnProgress
from pscluster.common.spec.job import JobSpec
from pscluster.worker.engine.train.trainer import Trainer
from pscluster.worker.engine.train.updating_trainer import UpdatingTrainer
from pscluster.worker.runtime.session import Session
from pscluster.worker.runtime.traced_session import TracedSession
from pscluster.worker.script.runner import run_script


def run_worker(config: NodeConfig, on_progress: OnProgress) -> None:
    """Ends by raising `Ended`, `JobFailed`, `InputError`, `Crashed`, or any other exception."""
    session = (TracedSession if trace.ON else Session)(config, on_progress)
    try:
        welcome = session.welcome()
        spec = JobSpec.model_validate_json(welcome.job).with_paths(config.paths)
        if spec.script:
            run_script(session, config, spec, welcome)
        else:
            updates = spec.cluster.update == "workers" and not welcome.alone
            (UpdatingTrainer if updates else Trainer)(session, config, welcome, spec).run()
    except Exception:
        session.rescue()
        raise
    finally:
        # After bad input the supervisor must hear why before the job goes on without this worker.
        if not isinstance(sys.exception(), InputError):
            session.close()
