import shutil

import numpy as np
import pytest

from pscluster.worker.data.formats.write import datum, numbered, write_lmdb, write_mean

SETS = {
    "examples/mnist/mnist_{}_lmdb": (("train", "test"), (1, 28, 28), None),
    "examples/cifar10/cifar10_{}_lmdb": (("train", "test"), (3, 32, 32), "examples/cifar10/mean.binaryproto"),
    "examples/imagenet/ilsvrc12_{}_lmdb": (
        ("train", "val"),
        (3, 256, 256),
        "data/ilsvrc12/imagenet_mean.binaryproto",
    ),
}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, tmp_path_factory, monkeypatch):
    """Caffe's paths start from the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PSCLUSTER_CACHE", str(tmp_path_factory.getbasetemp() / "caffe-cache"))


@pytest.fixture(scope="session")
def bare_samples(shared_data):
    """Caffe's own files, with no data beside them."""
    folder = shared_data.parent / "samples" / "caffe"
    if not folder.is_dir():
        pytest.skip(f"no Caffe samples in {folder}")
    return folder


@pytest.fixture(scope="session")
def samples(bare_samples, tmp_path_factory):
    """A copy, with generated data where the files look for it."""
    root = tmp_path_factory.mktemp("caffe") / "root"
    shutil.copytree(bare_samples, root, copy_function=shutil.copyfile)
    for folder in (root, *filter(lambda path: path.is_dir(), root.rglob("*"))):
        folder.chmod(0o755)
    random = np.random.default_rng(1)
    for pattern, (parts, shape, mean) in SETS.items():
        for part in parts:
            images = random.integers(0, 256, (4 if "imagenet" in pattern else 70, *shape), np.uint8)
            write_lmdb(root / pattern.format(part), numbered(datum(x, n % 10) for n, x in enumerate(images)))
        if mean:
            write_mean(root / mean, images.mean(axis=0))
    return root
