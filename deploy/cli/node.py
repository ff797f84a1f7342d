"""`ps-node`"""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from pscluster.common.errors import InputError
from pscluster.deploy.cli import VERSION, run

Role = Annotated[str, typer.Argument(metavar="coordinator|server|worker", show_default=False)]
_ONLY_FOR = {
    ("coordinator",): (
        "JOB",
        "--out",
        "--set",
        "--resume",
        "--dry-run",
        "--workers",
        "--servers",
        "--weights",
        "--snapshot",
    ),
    ("server", "worker"): ("--run", "--start-timeout", "--max-restarts"),
    ("coordinator", "server"): ("--address", "--bind", "--port"),
    ("worker",): ("--gpu", "--threads"),
}
_CURES = {
    "--start-timeout": "use --set cluster.start_timeout=SECONDS",
    "--max-restarts": "use --set cluster.max_restarts=N",
    "--run": "name the folder with --out",
    **dict.fromkeys(_ONLY_FOR["coordinator",], "drop it, as the coordinator hands out the job"),
    **dict.fromkeys(_ONLY_FOR["coordinator", "server"], "drop it, as a worker listens on no port"),
}


def _option(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, **limits)


def _refuse_others(role: str, given: dict[str, object]) -> None:
    if role not in ("coordinator", "server", "worker"):
        raise InputError(f"{role!r} is no role; write coordinator, server or worker")
    for roles, options in _ONLY_FOR.items():
        for option in options:
            if role not in roles and given[option] is not None:
                cure = _CURES.get(option, "drop it")
                raise InputError(f"{option} is for a {' or a '.join(roles)}, not a {role}; {cure}")


def command(
    role: Role,
    job: Annotated[
        str | None, typer.Argument(help="Coordinator: a job, in any of the forms that ps-launch takes.")
    ] = None,
    zookeeper: Annotated[
        str | None, _option("HOST:PORT,...", "The ensemble. Default: $PSCLUSTER_ZOOKEEPER.")
    ] = None,
    job_name: Annotated[
        str | None, _option("NAME", "The same for all members of a job. Default: default.")
    ] = None,
    secret_file: Annotated[
        Path | None,
        _option("FILE", "The job's secret. Default: $PSCLUSTER_SECRET, else ~/.config/pscluster/secret."),
    ] = None,
    ticket: Annotated[
        Path | None,
        _option("DIR", "Join the job that ps-launch runs in DIR; or a copy of its ticket.", "--run"),
    ] = None,
    out: Annotated[
        Path | None, _option("DIR", "Coordinator: the run's folder. Default: runs/NAME-DATE-TIME.")
    ] = None,
    overrides: Annotated[
        list[str] | None, _option("KEY=VALUE", "Coordinator: override a key of the job.", "--set")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Coordinator: go on from the newest checkpoint.")
    ] = False,
    weights: Annotated[list[str] | None, _option("FILE", "Coordinator: the weights to start from.")] = None,
    snapshot: Annotated[Path | None, _option("FILE", "Coordinator: go on from a Caffe .solverstate.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Coordinator: check the job and its data, and start nothing.")
    ] = False,
    workers: Annotated[
        int | None,
        _option("N", "Coordinator: workers to wait for. Default: the job's, or 1.", min=1, max=1024),
    ] = None,
    servers: Annotated[
        int | None,
        _option("N", "Coordinator: servers to wait for. Default: the job's, or 1.", min=0, max=1024),
    ] = None,
    name: Annotated[str | None, _option("TEXT", "This member's name. Default: ROLE-HOST-PID.")] = None,
    host: Annotated[
        str | None, _option("TEXT", "This host's name; copies of a shard go to different hosts.")
    ] = None,
    gpu: Annotated[int | None, _option("N", "Worker: the GPU to train on. Default: the CPU.", min=0)] = None,
    threads: Annotated[
        int | None, _option("N", "Worker: threads. Default: all cores, or 1 with a GPU.", min=1, max=4096)
    ] = None,
    address: Annotated[
        str | None, _option("ADDR", "What others connect to. Default: the address that routes to ZooKeeper.")
    ] = None,
    bind: Annotated[str | None, _option("ADDR", "Where to listen, if not on --address.")] = None,
    port: Annotated[
        int | None, _option("N", "The port to listen on. Default: any.", min=0, max=65535)
    ] = None,
    start_timeout: Annotated[
        float | None, _option("SECONDS", "Server, worker: how long to wait for a coordinator. Default: 120.")
    ] = None,
    max_restarts: Annotated[
        int | None, _option("N", "Server, worker: restarts after crashes. Default: 3.", min=0, max=1000)
    ] = None,
    leave_status: Annotated[
        int,
        _option("N", "Exit status after SIGTERM, for schedulers that replace only failures.", min=0, max=255),
    ] = 0,
    version: Annotated[bool, VERSION] = False,
) -> None:
    """Run one member of a job, and restart it if it crashes.

    SIGTERM is a clean leave. Ctrl-C on the leading coordinator saves a checkpoint and ends the job.
    A second coordinator for the same job is a standby.

    Exit status: 0 finished or left, 1 failed, 2 bad input or refused, 130 interrupted.
    """
    from pscluster.deploy.stop_signals import exit_on_stop_signals

    exit_on_stop_signals(leave_status)
    given: dict[str, object] = {
        "JOB": job,
        "--out": out,
        "--set": overrides or None,
        "--workers": workers,
        "--servers": servers,
        "--weights": weights or None,
        "--snapshot": snapshot,
    }
    given |= {"--resume": resume or None, "--dry-run": dry_run or None, "--run": ticket, "--gpu": gpu}
    given |= {"--threads": threads, "--address": address, "--bind": bind, "--port": port}
    _refuse_others(role, {**given, "--start-timeout": start_timeout, "--max-restarts": max_restarts})

    from pscluster.deploy.node.access import Listening, by_name, by_ticket

    listening = Listening(address, bind, port or 0)
    if role == "coordinator":
        from pscluster.deploy.node.coordinator import CoordinatorRequest, coordinate

        if job is None:
            raise InputError("a coordinator needs a job, as in `ps-node coordinator digits --zookeeper ADDR`")
        request = CoordinatorRequest(
            job=job,
            out=out,
            overrides=overrides or (),
            resume=resume,
            dry_run=dry_run,
            zookeeper=zookeeper,
            weights=weights or (),
            snapshot=snapshot,
            workers=workers,
            servers=servers,
            job_name=job_name,
            secret_file=secret_file,
            name=name,
            host=host,
            listening=listening,
        )
        raise typer.Exit(coordinate(request, leave_status))

    from pscluster.deploy.node.member import Joiner, join

    if ticket and (zookeeper, job_name, secret_file) != (None, None, None):
        raise InputError("--run names the job and its secret; drop --zookeeper, --job-name and --secret-file")
    if start_timeout is not None and not 0 < start_timeout < float("inf"):
        raise InputError(f"--start-timeout {start_timeout:g}: give a number of seconds above 0")
    limits = start_timeout or 120.0, 3 if max_restarts is None else max_restarts
    joiner = Joiner("worker" if role == "worker" else "server", name, host, *limits, gpu, threads, listening)
    access = by_ticket(ticket) if ticket else by_name(zookeeper, job_name, secret_file)
    raise typer.Exit(join(joiner, access, by_ticket=ticket is not None, leave_status=leave_status))


def main() -> None:
    # With one hash seed, a script's set of strings has one order on all workers.
    if "worker" in sys.argv[1:] and "PYTHONHASHSEED" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    run(command)


if __name__ == "__main__":
    main()
