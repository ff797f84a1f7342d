"""A short seeded run of every target, the inputs that once made a reader fall, and the harness itself."""

import os
import re
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from pscluster.common.errors import InputError
from pscluster.worker.data.formats import arrays
from tests.fuzz import TARGETS, users
from tests.fuzz.runner import Seed, fuzz, prepared

CASES = 40
DEEP = b"[" * 100_000
FINDINGS = [
    ("tickets", "copy.json", rb"node1:2181", rb"\\u0000"),
    ("tickets", "copy.json", rb"^{", b'{"a":' + DEEP),
    ("tables", "keys.npy", rb"}", b"{"),
    ("tables", "rows.npy", rb"\(\d+,", b"(-9,"),
    ("run_folders", "data.json", rb'"inputs":.*?}},', b'"inputs":{"train":{}},'),
    ("run_folders", "data.json", rb'"mean":', b'"mean":' + DEEP),
    ("run_folders", "status.json", rb'"time": ?', b'"time": 1e300, "was": '),
    ("arrays", "y.npy", rb"b\0\0\0", b"b\0\0\x7f"),
    ("caffe", "deep.prototxt", rb"crop_param { axis: 1", b"crop_param { axis: -2147483648"),
    ("package_lists", "requirements.txt", rb"more.txt", b"a" * 5000),
    ("package_lists", "requirements.txt", rb"-r more.txt\n", b"-r more.txt\n" * 101),
    ("package_lists", "uv.lock", rb"\[{", b"[" * 5000),
    ("checkpoints", "manifest.json", rb"^{", b'{"a":' + DEEP),
    ("forged_checkpoints", "manifest.json", rb'"sha256": {', b'"sha256": {"/dev/zero": "",'),
    ("forged_checkpoints", "optimizer.safetensors", rb"exp_avg_sq", b"exp_avg_sx"),
    ("forged_checkpoints", "model.safetensors", rb"(?s).{4}\Z", b""),
    ("forged_checkpoints", "rows.npy", rb"<f4", b"<f2"),
    ("tensor_files", "model.safetensors", rb"(?s)^.{8}", struct.pack("<Q", 2**63)),
    ("tensor_files", "model.safetensors", rb"F32", b"F33"),
    ("tensor_files", "model.safetensors", rb'offsets":\[0,', b'offsets":[4,'),
]
"""The target, the end of a file's name, and what replaces a pattern's first match in that file."""


@pytest.mark.timeout(900)
def test_no_reader_falls():
    """The harness forks, so it runs in a process that has no threads of other tests."""
    command = [sys.executable, "-m", "tests.fuzz", "--cases", str(CASES)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = re.findall(rf"(\w+): {CASES} cases, (\d+) refused", done.stdout)
    assert [name for name, _ in counts] == [*TARGETS] and 0 < sum(int(n) for _, n in counts) < CASES * len(
        counts
    )


@pytest.mark.parametrize(("target", "file", "pattern", "new"), FINDINGS, ids=lambda value: str(value)[:24])
def test_what_once_fell_is_refused(target, file, pattern, new, tmp_path, monkeypatch):
    monkeypatch.setenv("PSCLUSTER_CACHE", str(tmp_path / "cache"))
    with prepared(TARGETS[target], tmp_path) as seeds:
        seed = next(seed for seed in seeds if seed.file.endswith(file))
        data, count = re.subn(pattern, new, Path(seed.file).read_bytes(), count=1)
        assert count and seed.fault(data) == (True, None)


def test_a_check_that_is_taken_out_of_a_real_reader_shows(monkeypatch):
    monkeypatch.setattr(arrays, "_check_size", lambda *_: None)
    assert any(
        kind.startswith("ValueError at arrays.py") for kind in fuzz(users.arrays, 1, range(99)).findings
    )


def spin():
    while True:
        pass


def refuse():
    raise InputError("something is wrong somewhere")


@pytest.mark.parametrize(
    ("fall", "kind"),
    [
        (spin, "a hang"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "a crash"),
        (lambda: b"a" * (150 << 20), "memory"),
        (lambda: bytes(1 << 40), "MemoryError"),
        (refuse, "unplaced"),
    ],
)
def test_each_way_to_fall_is_told(fall, kind):
    def planted():
        Path("file").write_bytes(b"valid")
        yield Seed("file", lambda: Path("file").read_bytes() == b"valid" or fall())

    outcome = fuzz(planted, 1, range(2), cap=0.1 if fall is spin else 30)
    assert outcome.cases == 2 and outcome.findings and all(own.startswith(kind) for own in outcome.findings)
