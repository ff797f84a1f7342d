"""`ps-launch` from end to end: it prepares the job, starts it, monitors it, and says how it ended."""

import os

from pscluster.common.errors import EXIT_STATUS, InputError, JobFailed
from pscluster.deploy.launch.conclusion import conclude, show_result
from pscluster.deploy.launch.detach import detach
from pscluster.deploy.launch.follower import Follower
from pscluster.deploy.launch.monitor import Monitor
from pscluster.deploy.launch.prepare import LaunchPlan, LaunchRequest, prepare
from pscluster.deploy.launch.start import started, take_folder
from pscluster.deploy.status.progress import Display
from pscluster.worker.tools.terminal import plain, tell


def launch(request: LaunchRequest) -> int:
    """Returns the exit status. Raises InputError only while nothing has been started."""
    plan = prepare(request)
    if request.dry_run:
        print(plain("\n".join([*plan.notices, plan.describe()])))
        return 0
    plan, lease = take_folder(plan, request)
    try:
        plan.job.install_snapshot(plan.folder)
        if request.detach:
            for notice in plan.notices:
                tell(notice)
            if (status := detach(plan.folder, plan.job.spec.cluster.start_timeout)) is not None:
                return status
        state, refused = _run(plan, request)
        if lease.settle(failed=state == "failed"):
            tell(f"nothing new was saved, so {plan.folder.path} is as it was before this resume")
            if refused:
                return 2
        return EXIT_STATUS[state]
    except InputError:
        lease.undo()
        raise
    except JobFailed:
        lease.settle(failed=True)
        raise
    finally:
        os.close(lease.lock)


def _run(plan: LaunchPlan, request: LaunchRequest) -> tuple[str, bool]:
    """Returns the job's last state, and whether a member or the checkpoint refused its input."""
    spec, folder = plan.job.spec, plan.folder
    with started(plan) as job:
        display = Display()
        for notice in plan.notices:
            display.line(notice, error=True)
        follower = Follower(folder, job.job_id, plan.job.hooks(folder), display, show_end=False)
        ending = Monitor(job.links, follower, spec.cluster, script=bool(spec.script)).run()
        result = conclude(folder, ending, follower.status)
        options = {"--hosts": request.hosts, "--ssh": request.ssh}
        again = [word for option, value in options.items() if value for word in (option, str(value))]
        show_result(display, folder, result, again)
        return result["state"], follower.refused or ending.refusal is not None
