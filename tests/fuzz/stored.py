"""What a run stores, and the files that its workers lend each other. Real jobs wrote `tests/formats`."""

import contextlib
import functools
import json
import shutil
from pathlib import Path

import msgspec
import numpy as np

from pscluster.common.errors import InputError, JobFailed
from pscluster.common.model.plan import GRAIN, Plan
from pscluster.common.model.tensors import Model, TableSpec, TensorSpec
from pscluster.common.stored.checkpoint import Checkpoint, Corrupt, newest_manifest
from pscluster.common.stored.checkpoint_format import MANIFEST, Manifest
from pscluster.common.stored.runfolder import RunFolder
from pscluster.common.stored.table_files import StoredTable
from pscluster.common.stored.tensorfile import checksum, merge
from pscluster.deploy.status.client import job_id_in, last_status
from pscluster.deploy.status.render import render
from pscluster.worker.tools.opened_model import OpenedModel, weights_in
from tests.fuzz.runner import Seed

FORMATS = Path(__file__).parents[1] / "formats"
WORDS = ["F32", "BF16", "U8", "I64", "bytes", "buffer", "adam", "mean", "outer", "fc1.bias", "/dev/zero"]
WORDS += ["pending", "tables", "frozen", "open_ended", "__metadata__"]


def _copy(name):
    return Path(shutil.copytree(FORMATS / name, name))


def _model_of(manifest):
    tensors = tuple(TensorSpec(own.name, own.shape, own.kind, dtype=own.dtype) for own in manifest.tensors)
    tables = tuple(TableSpec(own.name, own.dim, own.rule) for own in manifest.tables or ())
    same = {name: getattr(manifest, name) for name in ("batch", "seed", "samples", "shuffle", "last_batch")}
    same = {name: value for name, value in same.items() if value is not msgspec.UNSET}
    return Model(tensors, manifest.rule, 100, tables=tables, **same)


def _resume(path, model):
    """Returns all that a coordinator reads of a checkpoint."""
    newest_manifest(path.parent)
    with contextlib.closing(Checkpoint(path)) as checkpoint:
        checkpoint.check_fits(model)
        plan = Plan(model.tensors, GRAIN)
        tables = [checkpoint.table(model, n, 1).read(0, 0, 1 << 20)[0] for n in range(len(model.tables))]
        counts, arrays = checkpoint.read(model, plan, 0)
        return counts, checkpoint.manifest.step, [array.tobytes() for array in (*arrays, *tables)]


def _checkpoint_seeds(read):
    for name in ("run-1", "run-3", "tables-2"):
        (path,) = _copy(name).glob("checkpoints/step-*")
        model = _model_of(newest_manifest(path.parent))
        own = functools.partial(read, path, model, _resume(path, model))
        for file in sorted(path.rglob("*.*")):
            yield Seed(str(file), own, (Corrupt, InputError), "", WORDS)


def checkpoints():
    """Damage is found, or else changes nothing."""

    def read(path, model, whole):
        assert _resume(path, model) == whole

    yield from _checkpoint_seeds(read)


def forged_checkpoints():
    """The checksums are made to fit, as after an edit by somebody's own tool."""

    def read(path, model, _):
        text = (path / MANIFEST).read_bytes()
        with contextlib.suppress(ValueError, RecursionError):
            manifest = msgspec.json.decode(text, type=Manifest)
            files = {str(file.relative_to(path)): file for file in path.rglob("*.*")}
            manifest.sha256.update({name: checksum(files[name]) for name in manifest.sha256 if name in files})
            (path / MANIFEST).write_bytes(msgspec.json.encode(manifest.sealed()))
        try:
            _resume(path, model)
        finally:
            (path / MANIFEST).write_bytes(text)

    yield from _checkpoint_seeds(read)


def tensor_files():
    """A final model is merged from the frozen tensors' file and the weights."""
    run = _copy("script-4")
    files = [*run.glob("checkpoints/frozen-*.safetensors"), *run.glob("checkpoints/*/model.safetensors")]
    for file in files:
        yield Seed(str(file), lambda: merge(files, Path("merged")), OSError, words=WORDS)


def worker_state():
    """The files that a joiner gets from another worker, and the values in them."""
    import torch

    from pscluster.worker.torch.state.keeper import Capture
    from pscluster.worker.torch.state.plain import from_plain, to_plain

    (path,) = _copy("script-4").glob("checkpoints/step-*")
    files = sorted(path.iterdir())

    def read():
        Capture.read({file.name: bytearray(file.read_bytes()) for file in files})

    yield from (Seed(str(file), read, JobFailed, words=WORDS) for file in files)
    tensors, value = {}, [torch.ones(2), np.ones(2), {1: (2, {3})}, torch.int8, torch.device("cpu")]
    Path("state.json").write_text(json.dumps(to_plain(value, "state", tensors)))

    def convert():
        try:
            plain = json.loads(Path("state.json").read_bytes())
        except (ValueError, RecursionError):
            return
        to_plain(from_plain(plain, tensors), "state", {})  # Only what could have been stored comes out.

    words = ["tensor", "array", "dtype", "device", "deque", "Counter", "set", "dict", "load", "__type__"]
    yield Seed("state.json", convert, (JobFailed, InputError), "", words)


def tables():
    folder = _copy("tables-2") / "tables" / "ids"
    for file in sorted(folder.iterdir()):
        yield Seed(str(file), lambda: StoredTable(folder).lookup([0, 1, -5, 2**40]), named=str(folder))


def run_folders():
    """`ps-status` and `ps-model` on a run that has ended."""
    folder = RunFolder(_copy("run-3"))

    def status():
        folder.is_run(), job_id_in(folder), weights_in(folder.path, len)
        if found := last_status(folder):
            render(found)

    def graph():
        model = OpenedModel(str(folder.path), len)
        with model.located():
            model.graph()

    for file in (folder.result, folder.last_status, folder.events):
        yield Seed(str(file), status, JobFailed, named="")
    yield Seed(str(folder.data), graph, named="run-3")
