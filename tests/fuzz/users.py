"""The files that users write or bring: jobs, hosts, lists of packages, Caffe's and SINGA's, and data."""

import contextlib
import functools
import gzip
import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import save_file

from pscluster.common.errors import InputError
from pscluster.common.spec import bundled
from pscluster.common.spec.data import DataSpec
from pscluster.common.spec.job import JobSpec
from pscluster.common.spec.validate import validate
from pscluster.deploy.hosts.hostsfile import read_hosts
from pscluster.deploy.hosts.packages import is_met, script_packages
from pscluster.worker.compat.open import open_model
from pscluster.worker.data.dataset import open_sets
from pscluster.worker.data.formats import write
from pscluster.worker.data.inspect import inspect_data
from pscluster.worker.engine.graph.build import build_graph
from pscluster.worker.engine.layers.base import LAYERS
from pscluster.worker.proto import caffemodel
from pscluster.worker.proto.binary import Malformed
from pscluster.worker.proto.schema import CAFFE, SINGA
from pscluster.worker.proto.singa import checkpoint_parts
from tests.fuzz.runner import Seed
from tests.worker.data.conftest import idx_bytes, picture, pixels
from tests.worker.data.rig import prepared

IMAGES = pixels(5, 3, 4, 4)


def _file(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def _words_of(schema):
    """Yields every key and every fixed value of a JSON schema."""
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
        yield from (word for word in schema.get("enum", ()) if isinstance(word, str))
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _words_of(inner)


def jobs():
    """No data is opened, and nothing is downloaded."""

    def read(name, shape):
        job = open_model(name)
        job.dump()
        if job.spec.model:
            with job.located():
                build_graph(job.spec.model, shape)

    schemas = [
        kind.model_json_schema() for kind in (JobSpec, *(own.options_class for own in LAYERS.values()))
    ]
    words = sorted({*_words_of(schemas), *LAYERS})
    shapes = {"digits": (64,), "lenet": (1, 28, 28), "cifar10": (3, 32, 32), "downpour": (64,)}
    for name, shape in shapes.items():
        shutil.copy(bundled.FOLDER / f"{name}.yaml", ".")
        yield Seed(f"{name}.yaml", functools.partial(read, f"./{name}.yaml", shape), words=words)
    text = "script: a.py\nargs: [b]\nsync: &s {mode: local, period: 4}\ncluster: {listen: 'a:1', ports: 7-9}"
    yield Seed(_file("script.yaml", text), lambda: read("script.yaml", None), words=[*words, "*s", "<<"])


def hosts():
    text = "a\nb:4 # c\nme@c gpus=0,2-3 data='/a b'\n[fd00::4]:2 servers=0\nd,e slots = 2 port=22\nb 1\n"
    words = ["workers=", "max_slots=", "addr=", "python=", "gpus=none", "cpu=", "%eth0"]
    yield Seed(_file("hosts.txt", text), lambda: read_hosts(Path("hosts.txt")), words=words)


def package_lists():
    @mock.patch("importlib.metadata.packages_distributions", dict)  # It takes a second.
    def read(name):
        folder = Path(name).absolute()
        found = script_packages(folder / "train.py", folder)
        for need in found.needs if found else ():
            is_met(need)

    project = "[project]\nname = 'p'\ndependencies = ['d>1']\noptional-dependencies = {x = ['e']}\n"
    listed = (
        "pscluster[torch]\n-r more.txt\nb >= 2; os_name == 'a' \\\n --hash=sha256:00 # c\n-e .[x]\n--pre\n"
    )
    lock = (
        "requires-python = '>=3.11'\n[[package]]\nname = 'p'\nsource = {virtual = '.'}\n"
        "dependencies = [{name = 'd', marker = \"os_name == 'posix'\"}]\n"
        "[[package]]\nname = 'd'\nversion = '2'\nsource = {registry = 'a'}\n"
    )
    files = {"a/requirements.txt": listed, "a/more.txt": "c @ git+ssh://a/b\n", "a/pyproject.toml": project}
    files |= {"b/uv.lock": lock, "b/pyproject.toml": project, "c/pyproject.toml": project}
    words = ["-c ", "-f ", "-i ", "~=", "===", " in ", "extra", "python_version", "dynamic"]
    for name in [_file(*pair) for pair in files.items()]:
        yield Seed(name, functools.partial(read, name[0]), named=f"/{name[0]}/", words=words)


def _imported(name):
    model = open_model(name)
    model.graph(), model.dump()
    if model.tops:
        model.tops("test", None)


def caffe():
    from google.protobuf import text_format

    from pscluster.worker.compat.caffe.builder import TYPES
    from tests.worker.compat.caffe.rig import SOLVER, layer
    from tests.worker.compat.caffe.test_text import NET, SEED_NET

    write.write_lmdb("db", write.numbered(map(write.datum, IMAGES)))
    more = layer("e", "Eltwise", "x y") + layer("n", "LRN", "e") + layer("a", "Accuracy", "ip label")
    binary = text_format.Parse(SEED_NET, CAFFE.Net()).SerializeToString()
    words = [*TYPES, "step", "multistep", "poly", "Adam", "gaussian", "xavier", "bilinear", "net.prototxt"]
    for name, content, schema in [
        ("net.prototxt", NET, CAFFE.Net),
        ("deep.prototxt", SEED_NET + more, CAFFE.Net),
        ("net.caffemodel", binary, CAFFE.Net),
        ("solver.prototxt", f"{SOLVER} test_iter: 1 test_interval: 2 snapshot: 2", CAFFE.Solver),
    ]:
        named = ".prototxt" if schema is CAFFE.Solver else None
        yield Seed(
            _file(name, content), functools.partial(_imported, name), named=named, words=words, schema=schema
        )


def _first_valid(name, texts):
    """Writes the first of the texts that is a valid model. Returns None if there is none."""
    for text in texts:
        with contextlib.suppress(InputError):
            _imported(_file(name, text))
            return functools.partial(_imported, name)


def caffe_layers():
    """A net of one layer for every type, so that most mutations fall on that layer's settings."""
    from pscluster.worker.compat.caffe.builder import TYPES
    from tests.worker.compat.caffe.rig import inputs, layer

    given = inputs(data=(2, 2, 4, 4), row=(2, 3), label=(2,))
    settings = ["", "num_output: 2", "kernel_size: 2", "num_output: 2 kernel_size: 2", "tiles: 2"]
    settings += ["num_output: 2 input_dim: 3", "shape { dim: 0 dim: -1 }"]
    bottoms = ["data", "row label", "data data", "label", "row row label"]
    for kind, own in TYPES.items():
        blocks = [f"{own.param} {{ {inner} }}" for inner in settings] if own.param else [""]
        suiting = [names for names in bottoms if 0 <= len(names.split()) - own.bottoms[0] <= 1]
        choices = itertools.product(suiting, blocks, ["a b", "a"] if kind in ("Accuracy", "Slice") else ["a"])
        texts = (given + layer("a", kind, bottom, block, tops) for bottom, block, tops in choices)
        if read := _first_valid(name := f"{kind}.prototxt", texts):
            yield Seed(name, read, words=["xavier", "bilinear"], schema=CAFFE.Net)


def engine_layers():
    given = {"data": [2, 4, 4], "row": [3], "label": [1]}
    for kind, own in LAYERS.items():
        schema = own.options_class.model_json_schema()
        least = dict.fromkeys(schema.get("required", ()), 2) | {"type": kind, "name": "a"}
        choices = [["data"], ["row", "label"], ["data", "data"], ["row"], ["label"], ["row", "row", "label"]]
        rest = {"inputs": given, "loss": "none", "outputs": ["a"]}
        models = ({"layers": [least | {"inputs": own}], **rest} for own in choices)
        if read := _first_valid(name := f"{kind}.json", (json.dumps({"model": own}) for own in models)):
            yield Seed(name, read, words=sorted({*_words_of(schema)}))


def singa():
    from tests.worker.compat.singa.rig import conf, dense, layer, param, random_records, records

    random_records("train.bin", 4, (2, 6, 6))
    filters = "convolution_conf { num_filters: 2 kernel: 3 }" + param("w") + param("b")
    layers = [
        records("batchsize: 2 shape: 2 shape: 6 shape: 6"),
        layer("c", "kCConvolution", "data", more=filters),
        layer("p", "kCPooling", "c", more="pooling_conf { pool: MAX kernel: 2 stride: 2 }"),
        layer("r", "kReLU", "p"),
        dense("ip", "r", 3),
        layer("loss", "kSoftmaxLoss", "ip", "data"),
    ]
    name = conf(layers, "test_steps: 1 test_freq: 2 cluster { nworker_groups: 1 }")
    yield Seed(name, lambda: _imported(name), schema=SINGA.Job)


def weights():
    layers = "[{type: dense, name: ip, units: 2}]"
    _file("job.yaml", f"model: {{inputs: [3], layers: {layers}}}")
    tensors = {"ip.weight": np.ones((2, 3), np.float32), "ip.bias": np.ones(2, np.float32)}
    save_file(tensors, "a.safetensors")
    saved = [caffemodel.Saved("ip", "InnerProduct", ["data"], list(tensors.values()))]
    caffemodel.write_weights(Path("a.caffemodel"), "net", saved, hdf5=False)
    _file("a.bin", b"".join(checkpoint_parts(tensors.items(), 1)))
    for name, schema in {"a.safetensors": None, "a.caffemodel": CAFFE.Net, "a.bin": SINGA.Checkpoint}.items():
        job = open_model("job.yaml", [f"model.weights={name}"])
        yield Seed(name, lambda job=job: job.graph().initial_flat(0), words=["F16", "BF16"], schema=schema)

    def read_state():
        return [blob.read() for blob in caffemodel.read_state("a.solverstate").history]

    caffemodel.write_state(Path("a.solverstate"), 1, "a", 0, tensors.values(), hdf5=False)
    yield Seed("a.solverstate", read_state, Malformed, "", schema=CAFFE.SolverState)


def _data(file, train, **options):
    """Returns the seed for one file of a set, which is checked as at a launch and read as by a worker."""
    spec = validate(DataSpec, {"train": train})

    def read():
        data = open_sets(spec, inspect_data(spec))["train"]
        for name in data.forms:
            prepared(data, [0, len(data) // 2, len(data) - 1], name)

    return Seed(file, read, **options)


def csv():
    words = ["NA", "1,5", "1.000,5", '""', "sep=;", "1e39", "TRUE", "$1", "5%", "2020-01-01", "\r\n"]
    texts = {
        "plain.csv": ("1,2.5,0\n-3,4e1,1\n5,6,2\n", {"label": -1}),
        "named.csv": ('# a\nx,"y z",kind\r\n1,2,cat\r\n3,4,"a, dog"\r\n', {"label": "kind"}),
        "german.csv": ("\ufeffx;y;k\n1,5;2;0\n3;4,25;1\n", {"label": "k"}),
        "keys.tsv": ("u\ti\tr\na\t7\t1\nb\t8\t2\n", {"label": "r", "categorical": {"i": "i"}}),
        "wide.csv": ("u i x r\na 7 1 1\nb 8 2 2\n".encode("utf-16"), {"label": "r", "indexed": {"u": "u"}}),
        "packed.csv.gz": (gzip.compress(b"1,2,0\n3,4,1\n", mtime=0), {"label": 2}),
    }
    texts["keys.tsv"][1]["indexed"] = {"u": "u"}
    for name, (text, keys) in texts.items():
        yield _data(_file(name, text), {"path": name, **keys}, words=words)


def arrays():
    np.save("x.npy", IMAGES.astype(np.float32)), np.save("y.npy", np.array([*"ababa"]))
    for name in ("x.npy", "y.npy"):
        yield _data(name, {"inputs": "x.npy", "labels": "y.npy", "standardize": True})
    (
        _file("x-ubyte", idx_bytes(IMAGES[:, 0])),
        _file("y-ubyte.gz", gzip.compress(idx_bytes(pixels(5)), mtime=0)),
    )
    for name in ("x-ubyte", "y-ubyte.gz"):
        yield _data(name, {"inputs": "x-ubyte", "labels": "y-ubyte.gz"})


def records():
    """Whole stores, and then single records in a sound store."""
    many = [*map(write.datum, pixels(200, 1, 4, 4))]
    write.write_lmdb("small_lmdb", write.numbered(many))
    write.write_lmdb("large_lmdb", write.numbered(map(write.datum, pixels(2, 3, 40, 40))))
    write.write_kvfile("a.bin", write.numbered(map(write.singa_record, IMAGES)))
    for name in ("small_lmdb/data.mdb", "large_lmdb/data.mdb", "a.bin"):
        yield _data(name, {"path": name.partition("/")[0]})

    def read(name, kind):
        Path("one.bin").unlink(missing_ok=True)
        write.write_kvfile("one.bin", write.numbered([Path(name).read_bytes()] * 2))
        _data("one.bin", {"path": "one.bin", "records": kind}).read()

    floats = IMAGES[0].astype(np.float32)
    kinds = [("caffe", CAFFE.Datum, write.datum(own, 1)) for own in (IMAGES[0], floats, picture(IMAGES[0]))]
    kinds += [("singa", SINGA.RawRecord, write.singa_record(own, 1)) for own in (IMAGES[0], floats)]
    for number, (kind, schema, record) in enumerate(kinds):
        name = _file(f"record-{number}", record)
        yield Seed(name, functools.partial(read, name, kind), named="one.bin", schema=schema)


def lists_and_texts():
    _file("a.png", picture(IMAGES[0])), _file("b c.jpg", picture(IMAGES[1], "JPEG"))
    _file("list.txt", "a.png 0\nb c.jpg 1\n")
    for name in ("list.txt", "a.png", "b c.jpg"):
        yield _data(name, {"path": "list.txt", "format": "images"})
    _file("text.txt", "abba é\r\nbaba ab\n"), _file("letters.txt", "ab é\n")
    yield _data("text.txt", {"path": "text.txt", "window": 3})
    yield _data("letters.txt", {"path": "text.txt", "window": 3, "vocabulary": "letters.txt"})


def means():
    np.save("x.npy", IMAGES)
    for name in ("mean.binaryproto", "mean.bin", "mean.npy"):
        write.write_mean(name, IMAGES[0])
        yield _data(name, {"inputs": "x.npy", "mean": name}, schema=CAFFE.Blob if "proto" in name else None)
    yield _data(_file("mean.txt", "1.5, 2\n3\n"), {"inputs": "x.npy", "mean": "mean.txt"})
