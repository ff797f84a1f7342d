"""Which GPUs a job gets on hosts with broken, mixed, old and sliced cards. The driver is a stand-in."""

import dataclasses
import importlib
import json
import os
import re
import sys
import types
from unittest import mock

import pynvml
import pytest

from pscluster.common.errors import InputError
from pscluster.common.host import gpus
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.deploy.model.device_option import choose_device
from pscluster.deploy.placement import devices, multi_host
from pscluster.deploy.placement.multi_host import HostEntry
from pscluster.deploy.placement.one_host import worker_devices
from pscluster.worker.engine.devices import open_device
from tests.harness import Process, command
from tests.testbed import nvml
from tests.testbed.nvml import Card

MIXED = [Card("GPU-0a", "GTX 1650", 4, (7, 5)), Card("GPU-1b"), Card("GPU-2c")]
V100 = Card("GPU-9f", "V100", 16, (7, 0))
SLICED = Card("GPU-5e", "A100", slices=[Card("MIG-a", gib=5), None, Card("MIG-b", gib=10), Card("MIG-c")])
LOST, FORBIDDEN = pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NO_PERMISSION
CUDA_13 = {"cupy_cuda13x": "14.0.1", "nvidia_cudnn_cu13": "9.13.0.50"}
CUDA_12 = {"cupy_cuda12x": "14.0.1", "nvidia_cudnn_cu12": "9.10.2.21"}


def broken(position, error):
    return [dataclasses.replace(c, error=error) if at == position else c for at, c in enumerate(MIXED)]


@pytest.fixture
def host(monkeypatch, tmp_path):
    """`host(cards, ...)` gives this process such a driver, and a Python with only these GPU packages."""

    def become(cards, visible=None, packages=CUDA_13, **driver):
        nvml.install(cards, patch=monkeypatch.setattr, **driver)
        if visible is not None:
            os.environ[gpus.VISIBLE] = visible
        site = tmp_path / "site"
        files = {f"{n}-{v}.dist-info/METADATA": f"Name: {n}\nVersion: {v}\n" for n, v in packages.items()}
        files |= dict.fromkeys(["cupy.py", "cudnn.py", "nvidia/cudnn/lib/libcudnn.so.9"] if files else [], "")
        for name, text in files.items():
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            (site / name).write_text(text)
        monkeypatch.setattr(sys, "path", [str(site), *(p for p in sys.path if "site-packages" not in p)])
        for name in ("cupy", "cudnn", "nvidia"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        return devices.look()

    monkeypatch.setattr(gpus, "PCI_DEVICES", tmp_path / "pci")
    for needed_later in ("psutil", "rich.console", "rich.table"):
        importlib.import_module(needed_later)
    gpus.confine.cache_clear()
    with mock.patch.dict(os.environ):
        os.environ.pop(gpus.VISIBLE, None)
        yield become
    gpus.confine.cache_clear()


def workers(found, **cluster):
    """Returns each worker's number and what CUDA shows it, and the notices."""
    notices, shown = [], {f"cuda:{gpu.index}": f"{gpu.index}={gpu.selector}" for gpu in found.gpus}
    names = worker_devices(ClusterSpec(**cluster), found, notices)
    return " ".join(shown.get(name, name) for name in names), "\n".join(notices)


@pytest.mark.parametrize(
    ("cards", "visible", "expected", "notice"),
    [
        (MIXED, None, "0=0 1=1 2=2", ""),
        (MIXED, "2, 0", "0=2 1=0", ""),
        (MIXED, "GPU-1", "0=1", ""),
        (MIXED, "1,-1,2", "0=1", ""),
        (MIXED, "", "cpu", ""),
        (MIXED, "NoDevFiles", "cpu", ""),
        (MIXED, "1,7,2", "0=1", "'7' in CUDA_VISIBLE_DEVICES names no GPU.*"),
        (MIXED, "1,GPU-1b", "0=1", "'GPU-1b' in CUDA_VISIBLE_DEVICES repeats a GPU.*"),
        (broken(0, LOST), None, "1=GPU-1b 2=GPU-2c", "GPU 0 is left out: .*GPU is lost.*"),
        (broken(2, LOST), "0,1", "0=GPU-0a 1=GPU-1b", ""),
        (broken(1, LOST), "1,2", "1=GPU-2c", "GPU 0 is left out.*"),
        (broken(1, LOST), "GPU-1b,GPU-2c", "1=GPU-2c", "GPU 0 is left out.*"),
        (broken(0, FORBIDDEN), None, "0=GPU-1b 1=GPU-2c", "card 0 on the bus .* may not open it.*"),
        (broken(0, FORBIDDEN), "0,1", "0=GPU-1b 1=GPU-2c", ""),
        ([SLICED], "MIG-c,MIG-a,MIG-b", "0=MIG-c 1=MIG-a 2=MIG-b", ""),
        ([SLICED], "MIG-x,MIG-a", "1=MIG-a", "GPU 0 is left out: the slice MIG-x.*"),
        ([SLICED, MIXED[1]], None, "0=MIG-a 1=MIG-b 2=MIG-c 3=GPU-1b", ""),
        ([SLICED, MIXED[1]], "1,MIG-b", "0=GPU-1b 1=MIG-b", ""),
        ([Card("GPU-5e", slices=[None]), MIXED[1]], None, "1=GPU-1b", "GPU 0 .* has no slice.*"),
    ],
)
def test_each_sound_gpu_gets_a_worker_and_the_others_are_named(host, cards, visible, expected, notice):
    found = host(cards, visible)
    assert workers(found)[0] == expected
    assert re.fullmatch(notice, workers(found)[1])
    assert all(fault in devices.describe([found]) for fault in found.faults)


@pytest.mark.parametrize(
    ("error", "has_card", "told"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, True, False),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, False, False),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, True, True),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, False, True),
    ],
)
def test_only_a_machine_without_a_driver_is_silent(host, error, has_card, told):
    (gpus.PCI_DEVICES / "0000:01:00.0").mkdir(parents=True)
    (gpus.PCI_DEVICES / "0000:01:00.0/vendor").write_text("0x10de\n" if has_card else "0x8086\n")
    names, notices = workers(host(MIXED, init=error))
    assert names == "cpu" and ("driver does not answer" in notices) == told


def test_a_job_that_needs_a_broken_gpu_is_told_why_it_is_missing(host):
    found = host(broken(0, LOST))
    assert workers(found, gpus=[2])[0] == "2=GPU-2c"
    with pytest.raises(InputError, match=r"no GPU 0: .* has GPUs 1, 2; .*GPU is lost"):
        workers(found, gpus=[0])
    with pytest.raises(InputError, match=r"no GPU 0 .*GPU is lost"):
        gpus.confine(0)
    assert choose_device(ClusterSpec(), "cuda", None, print).device == "cuda:1"
    site = multi_host.Site(HostEntry("a", ""), host(MIXED, init=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    with pytest.raises(InputError, match=r"no host has a GPU.*\n  a: .*version mismatch"):
        multi_host.across_hosts(ClusterSpec(gpus="only"), [site], "hosts")


@pytest.mark.parametrize(
    ("cards", "visible", "name", "shown", "gib"),
    [
        (MIXED, None, "cuda:0", "0", 4),
        (MIXED, "2,0", "cuda:1", "0", 4),
        (broken(0, LOST), None, "cuda:2", "GPU-2c", 24),
        ([SLICED], "MIG-a,MIG-b", "cuda:1", "MIG-b", 10),
    ],
)
def test_the_engine_opens_the_gpu_whose_memory_was_checked(
    host, monkeypatch, cards, visible, name, shown, gib
):
    def seen_by_cuda(_):
        return os.environ["CUDA_DEVICE_ORDER"], os.environ[gpus.VISIBLE]

    os.environ["CUDA_DEVICE_ORDER"] = "FASTEST_FIRST"
    host(cards, visible)
    module = types.SimpleNamespace(CudaDevice=seen_by_cuda)
    monkeypatch.setitem(sys.modules, "pscluster.worker.engine.cuda.device", module)
    place = choose_device(ClusterSpec(), name, None, print)
    assert place.free == gib << 29
    assert [open_device(place.device, 1) for _ in range(2)] == [("PCI_BUS_ID", shown)] * 2


def test_each_worker_of_a_script_sees_its_own_slice(tmp_path, started):
    nvml.install_in(tmp_path, [SLICED])
    (tmp_path / "train.py").write_text(
        "import os, pathlib, time\n"
        f"seen = pathlib.Path({str(tmp_path)!r})\n"
        "(seen / os.environ['CUDA_VISIBLE_DEVICES']).touch()\n"
        "while len(list(seen.glob('MIG*'))) < 3:\n    time.sleep(0.05)\n"
        "raise RuntimeError('that is all')\n"
    )
    env = {"PYTHONPATH": str(tmp_path), gpus.VISIBLE: "MIG-a,MIG-b,MIG-c"}
    started.append(Process([*command("launch"), "train.py", "--set=cluster.max_restarts=0"], tmp_path, env))
    assert "that is all" in started[0].wait(1).output
    assert sorted(path.name for path in tmp_path.glob("MIG*")) == ["MIG-a", "MIG-b", "MIG-c"]
    listed = json.loads(Process([*command("devices"), "--json"], tmp_path, env).wait().output)
    assert [gpu["memory_bytes"] >> 30 for gpu in listed[0]["gpus"]] == [5, 10, 24]


@pytest.mark.parametrize(
    ("cards", "cuda", "packages", "expected", "notice"),
    [
        ([V100], 13, CUDA_12, "0=0", ""),
        ([V100], 13, CUDA_13, "cpu", r".*V100\) is too old for the cupy-cuda13x.*\[cuda12\].*"),
        ([V100], 12, CUDA_12 | {"nvidia_cudnn_cu12": "9.11.0.98"}, "cpu", ".*too old .*cudnn-cu12 9.11.*"),
        ([V100, MIXED[0]], 13, CUDA_13, "1=1", "training on GPU 1: GPU 0 .* too old.*"),
        ([MIXED[1]], 12, CUDA_13, "cpu", r".*runs only CUDA 12.*\[cuda12\].*"),
        ([MIXED[1]], 11, CUDA_12, "cpu", ".*update the driver"),
        ([MIXED[1]], 13, {}, "cpu", r".*needs CuPy.*; install it with `pip install 'pscluster\[cuda13\]'`"),
        ([MIXED[1], V100], 13, {}, "cpu", r".*; install it with `pip install 'pscluster\[cuda12\]'`"),
    ],
)
def test_libraries_that_cannot_run_on_a_card_are_found_before_the_start(
    host, cards, cuda, packages, expected, notice
):
    found = host(cards, packages=packages, cuda=cuda)
    assert workers(found)[0] == expected
    assert re.fullmatch(notice, workers(found)[1])
    problem = multi_host.gpu_problem(
        ClusterSpec(gpus=list(range(len(cards)))), multi_host.Site(HostEntry("a", ""), found)
    )
    assert problem == found.gpu_problem and bool(problem) == bool(notice)
