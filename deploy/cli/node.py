"""`ps-node`"""

import os
import sys
from typing import Annotated

import typer

from pscluster.common.errors import InputError
from pscluster.deploy.cli import VERSION, WithScriptArguments, run
from pscluster.deploy.options import NodeOptions
from pscluster.deploy.stop_signals import exit_on_stop_signals

_ONLY_FOR = {
    ("coordinator",): (
        "job",
        "args",
        "module",
        "out",
        "overrides",
        "resume",
        "dry_run",
        "workers",
        "servers",
        "weights",
        "snapshot",
    ),
    ("server", "worker"): ("ticket", "start_timeout", "max_restarts"),
    ("coordinator", "server"): ("address", "bind", "port"),
    ("worker",): ("gpu", "threads"),
}
_SPELLINGS = {"job": "JOB", "args": "-- ARGS", "module": "-m", "overrides": "--set", "ticket": "--run"}
_CURES = {
    "start_timeout": "use --set cluster.start_timeout=SECONDS",
    "max_restarts": "use --set cluster.max_restarts=N",
    "ticket": "name the folder with --out",
    **dict.fromkeys(_ONLY_FOR["coordinator",], "drop it, as the coordinator hands out the job"),
    **dict.fromkeys(_ONLY_FOR["coordinator", "server"], "drop it, as a worker listens on no port"),
}


def _refuse_others(options: NodeOptions) -> None:
    role = options.role
    if role not in ("coordinator", "server", "worker"):
        raise InputError(f"{role!r} is no role; write coordinator, server or worker")
    for roles, names in _ONLY_FOR.items():
        for name in names:
            if role not in roles and getattr(options, name) != getattr(NodeOptions, name):
                option, cure = (
                    _SPELLINGS.get(name, f"--{name.replace('_', '-')}"),
                    _CURES.get(name, "drop it"),
                )
                raise InputError(f"{option} is for a {' or a '.join(roles)}, not a {role}; {cure}")


def command(options: NodeOptions, version: Annotated[bool, VERSION] = False) -> None:
    """Run one member of a job, and restart it if it crashes.

    SIGTERM is a clean leave. Ctrl-C on the leading coordinator saves a checkpoint and ends the job.
    A second coordinator for the same job is a standby.

    Exit status: 0 finished or left, 1 failed, 2 bad input or refused, 130 interrupted.
    """
    exit_on_stop_signals(options.leave_status)
    _refuse_others(options)
    if options.role == "coordinator":
        if options.job is None and options.module is None:
            raise InputError("a coordinator needs a job, as in `ps-node coordinator digits --zookeeper ADDR`")
        from pscluster.deploy.node.coordinator import coordinate

        raise typer.Exit(coordinate(options))
    if options.ticket and (options.zookeeper, options.job_name, options.secret_file) != (None, None, None):
        raise InputError("--run names the job and its secret; drop --zookeeper, --job-name and --secret-file")
    if options.start_timeout is not None and not 0 < options.start_timeout < float("inf"):
        raise InputError(f"--start-timeout {options.start_timeout:g}: give a number of seconds above 0")
    from pscluster.deploy.node.member import join

    raise typer.Exit(join(options))


def main() -> None:
    # With one hash seed, a script's set of strings has one order on all workers.
    if "worker" in sys.argv[1:] and "PYTHONHASHSEED" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    run(command, parser=WithScriptArguments)


if __name__ == "__main__":
    main()
