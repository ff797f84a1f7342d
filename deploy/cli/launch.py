"""`ps-launch`"""

from pathlib import Path
from typing import Annotated

import typer

from pscluster.common.errors import InputError
from pscluster.deploy.cli import VERSION, run


def command(
    job: Annotated[
        str | None,
        typer.Argument(
            help="A job.yaml, a Caffe solver, a SINGA job.conf, a run's folder, or a bundled job."
        ),
    ] = None,
    hosts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run over ssh on these hosts, one a line.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder. Default: runs/NAME-DATE-TIME.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the job.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the newest checkpoint.")] = False,
    weights: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="Start from these: safetensors, a .caffemodel or a SINGA checkpoint."
        ),
    ] = None,
    snapshot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Go on from a Caffe .solverstate, in a new run.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the job and print which process would run where.")
    ] = False,
    ssh: Annotated[str | None, typer.Option(metavar="COMMAND", help="What to run in place of ssh.")] = None,
    zookeeper: Annotated[
        str | None, typer.Option(metavar="HOST:PORT,...", help="Use this ZooKeeper, not a private one.")
    ] = None,
    install: Annotated[
        bool, typer.Option("--install", help="Set up this pscluster on hosts that lack it.")
    ] = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once the job has started, and leave it running.")
    ] = False,
    stop: Annotated[
        Path | None, typer.Option(metavar="DIR", help="End the job in this folder, after a checkpoint.")
    ] = None,
    version: Annotated[bool, VERSION] = False,
) -> None:
    """Run a training job: here, on the hosts of --hosts, or on the nodes of a Slurm allocation.

    Exit status: 0 finished, 1 failed, 2 bad input (nothing was started), 130 interrupted.
    """
    if stop is not None:
        if any(
            (job, hosts, out, overrides, resume, dry_run, ssh, zookeeper, install, detach, weights, snapshot)
        ):
            raise InputError("--stop takes only the run's folder; drop the other arguments")
        from pscluster.deploy.launch import detach as detached

        raise typer.Exit(detached.stop(stop))
    if job is None:
        raise InputError("name a job, as in `ps-launch digits`; --help lists the options")
    from pscluster.deploy.launch.main import launch
    from pscluster.deploy.launch.prepare import LaunchRequest

    request = LaunchRequest(
        job=job,
        out=out,
        overrides=overrides or (),
        resume=resume,
        dry_run=dry_run,
        zookeeper=zookeeper,
        weights=weights or (),
        snapshot=snapshot,
        hosts=hosts,
        ssh=ssh,
        install=install,
        detach=detach,
    )
    raise typer.Exit(launch(request))


def main() -> None:
    run(command)


if __name__ == "__main__":
    main()
