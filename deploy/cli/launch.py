"""`ps-launch`"""

from typing import Annotated

import typer

from pscluster.common.errors import InputError
from pscluster.common.process.imports import never_collected
from pscluster.deploy.cli import VERSION, WithScriptArguments, run
from pscluster.deploy.options import LaunchOptions


def command(options: LaunchOptions, version: Annotated[bool, VERSION] = False) -> None:
    """Run a training job: here, on the hosts of --hosts, or on the nodes of a Slurm allocation.

    Exit status: 0 finished, 1 failed, 2 bad input (nothing was started), 130 interrupted.
    """
    if options.stop is not None:
        if options != LaunchOptions(stop=options.stop):
            raise InputError("--stop takes only the run's folder; drop the other arguments")
        from pscluster.deploy.launch.detach import is_left_running, stop

        if is_left_running(options.stop):
            from pscluster.deploy.launch.attach import attach

            attach(options.stop, stopping=True)
            raise typer.Exit(0)
        raise typer.Exit(stop(options.stop))
    if options.attach is not None:
        if options != LaunchOptions(attach=options.attach):
            raise InputError("--attach takes only the run's folder; drop the other arguments")
        from pscluster.deploy.launch.attach import attach

        raise typer.Exit(attach(options.attach))
    if options.job is None and options.module is None:
        raise InputError("name a job, as in `ps-launch digits`; --help lists the options")
    with never_collected():
        from pscluster.deploy.launch.main import launch

    raise typer.Exit(launch(options).status)


def main() -> None:
    run(command, parser=WithScriptArguments)


if __name__ == "__main__":
    main()
