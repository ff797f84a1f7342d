"""The options that the commands pass on. Each class both declares its options and holds their values."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from pscluster.common.errors import InputError

Ssh = Annotated[str | None, Option(metavar="COMMAND", help="What to run in place of ssh.")]
ScriptArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="-- ARGS", help="The script's own arguments.", show_default=False),
]


@dataclass(frozen=True)
class LaunchOptions:
    job: Annotated[
        str | None,
        typer.Argument(
            help="A script, a job.yaml, a Caffe solver, a SINGA job.conf, a run's folder, or a bundled job."
        ),
    ] = None
    args: ScriptArguments = None
    module: Annotated[
        str | None, Option("-m", "--module", metavar="NAME", help="In place of JOB: as `python -m NAME`.")
    ] = None
    hosts: Annotated[Path | None, Option(metavar="FILE", help="Run over ssh on these hosts, one a line.")] = (
        None
    )
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder. Default: runs/NAME-DATE-TIME.")
    ] = None
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a key of the job.")
    ] = None
    resume: Annotated[bool, Option("--resume", help="Go on from the newest checkpoint.")] = False
    weights: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Start from these: safetensors, a .caffemodel or a SINGA checkpoint."),
    ] = None
    snapshot: Annotated[
        Path | None, Option(metavar="FILE", help="Go on from a Caffe .solverstate, in a new run.")
    ] = None
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the job and print which process would run where.")
    ] = False
    ssh: Ssh = None
    zookeeper: Annotated[
        str | None, Option(metavar="HOST:PORT,...", help="Use this ZooKeeper, not a private one.")
    ] = None
    install: Annotated[
        bool, Option("--install", help="Set up pscluster and a script's packages on the hosts.")
    ] = False
    detach: Annotated[
        bool, Option("--detach", help="Return once the job has started, and leave it running.")
    ] = False
    stop: Annotated[
        Path | None, Option(metavar="DIR", help="End the job in this folder, after a checkpoint.")
    ] = None
    attach: Annotated[
        Path | None, Option(metavar="DIR", help="Follow the job in this folder again, and fetch its results.")
    ] = None


def _option(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    return Option(*names, metavar=metavar, help=text, show_default=False, **limits)


@dataclass(frozen=True)
class NodeOptions:
    role: Annotated[str, typer.Argument(metavar="coordinator|server|worker", show_default=False)]
    job: Annotated[
        str | None, typer.Argument(help="Coordinator: a job, in any of the forms that ps-launch takes.")
    ] = None
    args: ScriptArguments = None
    module: Annotated[
        str | None, _option("NAME", "Coordinator, in place of JOB: as `python -m NAME`.", "-m", "--module")
    ] = None
    zookeeper: Annotated[
        str | None, _option("HOST:PORT,...", "The ensemble. Default: $PSCLUSTER_ZOOKEEPER.")
    ] = None
    job_name: Annotated[
        str | None, _option("NAME", "The same for all members of a job. Default: default.")
    ] = None
    secret_file: Annotated[
        Path | None,
        _option("FILE", "The job's secret. Default: $PSCLUSTER_SECRET, else ~/.config/pscluster/secret."),
    ] = None
    ticket: Annotated[
        Path | None,
        _option("DIR", "Join the job that ps-launch runs in DIR; or a copy of its ticket.", "--run"),
    ] = None
    out: Annotated[
        Path | None, _option("DIR", "Coordinator: the run's folder. Default: runs/NAME-DATE-TIME.")
    ] = None
    overrides: Annotated[
        list[str] | None, _option("KEY=VALUE", "Coordinator: override a key of the job.", "--set")
    ] = None
    resume: Annotated[bool, Option("--resume", help="Coordinator: go on from the newest checkpoint.")] = False
    weights: Annotated[list[str] | None, _option("FILE", "Coordinator: the weights to start from.")] = None
    snapshot: Annotated[Path | None, _option("FILE", "Coordinator: go on from a Caffe .solverstate.")] = None
    dry_run: Annotated[
        bool, Option("--dry-run", help="Coordinator: check the job and its data, and start nothing.")
    ] = False
    workers: Annotated[
        int | None,
        _option("N", "Coordinator: workers to wait for. Default: the job's, or 1.", min=1, max=1024),
    ] = None
    servers: Annotated[
        int | None,
        _option("N", "Coordinator: servers to wait for. Default: the job's, or 1.", min=0, max=1024),
    ] = None
    name: Annotated[str | None, _option("TEXT", "This member's name. Default: ROLE-HOST-PID.")] = None
    host: Annotated[
        str | None, _option("TEXT", "This host's name; copies of a shard go to different hosts.")
    ] = None
    gpu: Annotated[int | None, _option("N", "Worker: the GPU to train on. Default: the CPU.", min=0)] = None
    threads: Annotated[
        int | None, _option("N", "Worker: threads. Default: all cores, or 1 with a GPU.", min=1, max=4096)
    ] = None
    address: Annotated[
        str | None, _option("ADDR", "What others connect to. Default: the address that routes to ZooKeeper.")
    ] = None
    bind: Annotated[str | None, _option("ADDR", "Where to listen, if not on --address.")] = None
    port: Annotated[int | None, _option("N", "The port to listen on. Default: any.", min=0, max=65535)] = None
    start_timeout: Annotated[
        float | None, _option("SECONDS", "Server, worker: how long to wait for a coordinator. Default: 120.")
    ] = None
    max_restarts: Annotated[
        int | None, _option("N", "Server, worker: restarts after crashes. Default: 3.", min=0, max=1000)
    ] = None
    leave_status: Annotated[
        int,
        _option("N", "Exit status after SIGTERM, for schedulers that replace only failures.", min=0, max=255),
    ] = 0


JobOptions = LaunchOptions | NodeOptions
"""Both say which job to run, where to start from, and where to write."""

Device = Annotated[
    str | None, Option(metavar="cpu|cuda:N", help="Default: as the job, a GPU if there is one.")
]
Gpu = Annotated[int | None, Option(metavar="N", min=0, help="The same as --device cuda:N.")]


def one_device(device: str | None, gpu: int | None) -> str | None:
    if device is not None and gpu is not None:
        raise InputError("both --device and --gpu are given; drop one")
    return device if gpu is None else f"cuda:{gpu}"


@dataclass(frozen=True)
class ScoringOptions:
    """The options of `ps-model` that say on which devices and hosts it works."""

    device: Device = None
    gpu: Gpu = None
    threads: Annotated[int | None, Option(metavar="N", min=1, max=4096, help="For each worker on a CPU.")] = (
        None
    )
    workers: Annotated[
        int | None, Option(metavar="N", min=1, max=1024, help="Spread over so many processes.")
    ] = None
    hosts: Annotated[Path | None, Option(metavar="FILE", help="Spread over these hosts, through ssh.")] = None
    ssh: Ssh = None

    @property
    def chosen_device(self) -> str | None:
        return one_device(self.device, self.gpu)

    @property
    def spread(self) -> dict[str, object]:
        """Returns the options that ask for other processes, by name."""
        return {"workers": self.workers, "hosts": self.hosts, "ssh": self.ssh}
