"""`ps-model`"""

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from pscluster.common.errors import InputError
from pscluster.common.stored.runfolder import json_safe
from pscluster.deploy.cli import run
from pscluster.deploy.options import Device, Gpu, ScoringOptions, one_device
from pscluster.deploy.stop_signals import interrupt_on_stop_signals
from pscluster.worker.tools.terminal import plain, tell

if TYPE_CHECKING:
    from pscluster.worker.tools.opened_model import OpenedModel

SUMMARY = """Work on a model outside training.

MODEL is a job.yaml, a bundled job, a run's folder, a Caffe solver or net, or a SINGA job.

Exit status: 0 done, 1 failed, 2 bad input, 130 interrupted.
"""
_CAFFE_FLAG = re.compile(r"-(model|weights|iterations|gpu|phase|level|stage)(=|$)")

Shape = Annotated[
    str | None, Option(metavar="C,H,W", help="Of one sample, where there is no data to tell it.")
]
Batch = Annotated[int | None, Option(metavar="N", min=1, max=2**24, help="Samples at a time.")]
Phase = Annotated[str | None, Option(metavar="train|test", help="Default: train.")]


@dataclass(frozen=True)
class ModelOptions:
    """What every subcommand takes: which model to open, and how to print the result."""

    model: Annotated[str | None, typer.Argument(help="A job, a run's folder, or a Caffe or SINGA file.")] = (
        None
    )
    flag: Annotated[str | None, Option("--model", hidden=True)] = None
    weights: Annotated[
        list[str] | None, Option(metavar="FILE", help="Of any format, or a run's folder. A later one wins.")
    ] = None
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a key of the job.")
    ] = None
    level: Annotated[int | None, Option(metavar="N", help="A Caffe net's level.")] = None
    stages: Annotated[list[str] | None, Option("--stage", metavar="A,B", help="A Caffe net's stages.")] = None
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False

    @contextlib.contextmanager
    def opened(self, shape: str | None = None) -> Iterator["OpenedModel"]:
        from pscluster.worker.tools.opened_model import OpenedModel, parse_shape

        names = [name for name in (self.model, self.flag) if name is not None]
        if len(names) != 1:
            raise InputError("name one model, as in `ps-model memory lenet`; --help lists the options")
        files = [
            part
            for text in self.weights or ()
            for part in ([text] if os.path.exists(text) else text.split(","))
        ]
        stages = [stage for text in self.stages or () for stage in text.split(",") if stage]
        opened = OpenedModel(
            names[0],
            tell,
            files,
            self.overrides or (),
            level=self.level,
            stages=stages,
            shape=parse_shape(shape),
        )
        with opened.located(), contextlib.suppress(BrokenPipeError):  # As after `| head`.
            yield opened

    def show(self, found: dict[str, Any], text: str) -> None:
        print(json.dumps(json_safe(found)) if self.as_json else plain(text))


def _refuse(why: str, **options: object) -> None:
    if given := [f"--{name}" for name, value in options.items() if value is not None and value is not False]:
        raise InputError(f"{', '.join(given)} cannot be used {why}")


def test(
    given: ModelOptions,
    where: ScoringOptions,
    phase: Annotated[str | None, Option(metavar="NAME", help="One of several test sets.")] = None,
    iterations: Annotated[
        int | None, Option(metavar="N", min=1, help="Batches. Default: a whole test.")
    ] = None,
    batch: Batch = None,
) -> None:
    """Score trained weights on the job's test set."""
    from pscluster.deploy.model import scoring

    with given.opened() as opened:
        found = scoring.run_test(opened, where, phase, batch, iterations)
        given.show(found, scoring.describe_test(found))


def predict(
    given: ModelOptions,
    where: ScoringOptions,
    more: Annotated[list[Path] | None, typer.Argument(metavar="[FILES]...", help="Further inputs.")] = None,
    inputs: Annotated[
        list[Path] | None, Option("--input", "-i", metavar="FILE", help="An array, a table, or images.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "--out", "-o", metavar="FILE", help=".npy, .csv or .tsv. Default: print."),
    ] = None,
    layer: Annotated[str | None, Option(metavar="NAME", help="Give this layer's values.")] = None,
    softmax: Annotated[
        bool, Option("--softmax", "--probabilities", help="Write probabilities, not logits.")
    ] = False,
    top: Annotated[int | None, Option(metavar="K", min=1, help="Give the best classes. Printed: 5.")] = None,
    labels: Annotated[Path | None, Option(metavar="FILE", help="The class names, one a line.")] = None,
    mean: Annotated[str | None, Option(metavar="FILE|A,B,C", help="To subtract from the inputs.")] = None,
    scale: Annotated[float | None, Option(metavar="X", help="Multiplies the inputs, after --mean.")] = None,
    color: Annotated[str | None, Option(metavar="rgb|bgr|gray", help="How images are decoded.")] = None,
    root: Annotated[
        Path | None, Option(metavar="DIR", help="Where the names in a list of images start.")
    ] = None,
    read: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="How a CSV input is written, such as encoding=cp1252 or skip=2."),
    ] = None,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="For a character model to go on from.")] = None,
    length: Annotated[
        int | None, Option(metavar="N", min=0, help="Characters to draw. Default: 500.")
    ] = None,
    temperature: Annotated[
        float | None, Option(metavar="T", help="0 takes the likeliest. Default: 1.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", min=0, help="Of the text. Default: the job's.")] = None,
    batch: Batch = None,
    shape: Shape = None,
) -> None:
    """Compute a trained model's outputs for new samples, or draw text from a character model."""
    from pscluster.deploy.model import scoring
    from pscluster.worker.tools.predict import predicting

    if given.flag and given.model:  # The first of the further inputs has taken the model's place.
        more, given = [Path(given.model), *(more or ())], replace(given, model=None)
    if more and inputs and inputs[1:]:
        raise InputError("the inputs' order is not clear; write --input once, or before every file")
    paths = (inputs or []) + (more or [])
    with given.opened(shape) as opened:
        if paths:
            _refuse("with --input", prompt=prompt, length=length, temperature=temperature, seed=seed)
            options = predicting.PredictOptions(
                paths,
                output,
                layer,
                softmax,
                top,
                labels,
                mean,
                scale,
                color,
                root,
                read or (),
                batch,
                given.as_json,
            )
            if found := predicting.predict(
                opened, options, functools.partial(scoring.scoring, opened, where)
            ):
                given.show(found, f"wrote {found['samples']:,} predictions of {found['layer']} to {output}")
            return
        from pscluster.worker.tools.predict import text_generation

        text_generation.check_writes(opened)
        why = "for drawing text"
        _refuse(why, layer=layer, softmax=softmax, top=top, labels=labels, mean=mean, root=root)
        _refuse(why, scale=scale, color=color, batch=batch, **where.spread)
        _refuse(why, read=read or None)
        text_generation.write_text(
            opened,
            text_generation.TextOptions(prompt, length, temperature, seed, output, given.as_json),
            functools.partial(scoring.open_scorer, opened, where),
        )


def time(
    given: ModelOptions,
    where: ScoringOptions,
    iterations: Annotated[
        int | None, Option(metavar="N", min=1, max=10**6, help="Default: 50, or 5 steps for a trace.")
    ] = None,
    phase: Phase = None,
    batch: Batch = None,
    shape: Shape = None,
    trace: Annotated[
        Path | None,
        Option(metavar="FILE", help="Run the job itself for a few steps, and write a Chrome trace."),
    ] = None,
) -> None:
    """Time each layer's forward and backward pass, as `caffe time` does. It needs no data."""
    with given.opened(shape) as opened:
        if trace:
            from pscluster.deploy.model import tracing

            _refuse(
                "with --trace",
                phase=phase,
                shape=shape,
                level=given.level,
                stage=given.stages,
                weights=given.weights,
            )
            found = tracing.write_trace(opened, where, given.overrides or (), batch, iterations or 5, trace)
            return given.show(found, tracing.describe(found))
        _refuse("without --trace", **where.spread)
        from pscluster.deploy.model import device_option
        from pscluster.worker.tools.measure import timing, workload

        sources, graph = workload.sources_and_graph(opened)
        phase = workload.choose_phase(graph, phase or "train")
        here = device_option.choose_device(opened.spec.cluster, where.chosen_device, where.threads, tell)
        work = workload.workload(opened, sources, graph, phase, gpu=here.device != "cpu", batch=batch)
        found = timing.time_model(opened, work, here, iterations or 50, quiet=given.as_json)
        if given.as_json:
            given.show(found, "")


def memory(
    given: ModelOptions,
    phase: Phase = None,
    batch: Batch = None,
    shape: Shape = None,
    device: Device = None,
    gpu: Gpu = None,
    workers: Annotated[
        int, Option(metavar="N", min=1, max=1024, help="For one of so many workers that share the batch.")
    ] = 1,
    limit: Annotated[
        str | None,
        Option(metavar="SIZE", help="Such as 16GiB, for the largest batch. Default: what is free."),
    ] = None,
    measure: Annotated[bool, Option("--measure", help="Also take real steps, and read the peak.")] = False,
) -> None:
    """Work out the memory that a model needs. It needs neither the data nor the device."""
    from pscluster.deploy.model import device_option
    from pscluster.worker.tools.measure import memory as accounts
    from pscluster.worker.tools.measure import workload

    with given.opened(shape) as opened:
        sources, graph = workload.sources_and_graph(opened)
        if given.weights:
            graph.check_weights()
        phase = workload.choose_phase(graph, phase or ("train" if graph.phases["train"].losses else "test"))
        if workers > 1 and (measure or phase != "train"):
            raise InputError("--workers is for training, and cannot be measured here; drop it")
        here = device_option.choose_device(
            opened.spec.cluster, one_device(device, gpu), None, tell, real=measure
        )
        work = workload.workload(
            opened, sources, graph, phase, gpu=here.device != "cpu", batch=batch, workers=workers
        )
        room = here.free if limit is None else accounts.parse_size(limit)
        found = accounts.report(opened, graph, work, here, room, measure=measure)
        given.show(found, accounts.describe(found, work))


def convert(
    given: ModelOptions,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "--out",
            "-o",
            metavar="FILE",
            help=".yaml, .safetensors or .caffemodel. Default: print.",
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the output if it exists.")] = False,
    shape: Shape = None,
) -> None:
    """Write a Caffe or SINGA file as job.yaml, or a model's weights in another format."""
    from pscluster.worker.tools import model_convert

    with given.opened(shape) as opened:
        if output:
            found = model_convert.convert(opened, output, force=force)
            return given.show(found, f"wrote {found['output']}")
        _refuse("without --output", force=force)
        from pscluster.common.spec.document import parse_yaml

        text = model_convert.job_text(opened)
        given.show(parse_yaml(text).value, text.rstrip("\n"))


def main() -> None:
    sys.argv[1:] = [f"-{word}" if _CAFFE_FLAG.match(word) else word for word in sys.argv[1:]]
    interrupt_on_stop_signals()
    run({command.__name__: command for command in (test, predict, time, memory, convert)}, SUMMARY)


if __name__ == "__main__":
    main()
