"""Workers that sum their gradients on the GPU, through faults. pool_train.py has the oracle."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

from pscluster.worker.torch.update.pooled import TorchDevice
from tests.worker.torch.pool_faults import passes, pools, repeated_steps

SCRIPT = Path(__file__).with_name("pool_train.py")
STEPS = 16
slow = pytest.mark.slow


@pytest.fixture
def train(device, launch, script_job, tmp_path):
    """Runs a job to its end, and checks that every fault has fired and every worker has the same model."""

    def run(*words, workers=3, sync=None, **cluster):
        cluster = {"workers": workers, "servers": 2, "update": "workers", "sum_on_gpus": True, **cluster}
        done = launch(script_job(SCRIPT, words, device, cluster=cluster, sync=sync or {})).wait(seconds=90)
        for fault in (word.partition("=")[0] for word in words if "@" in word and "poisoned" not in word):
            assert (tmp_path / f"{fault}.fired").exists()
        bits = re.findall(r"as one process, with the bits (\S+)", done.output)
        assert len(bits) == workers and len(set(bits)) == 1, done.output
        return done

    return run


def test_a_death_in_mid_sum_costs_one_step_and_no_memory(train, device, tmp_path):
    """On a GPU this counts the memory of the whole card, so no other test may run beside it."""
    ballast = 2**26 if device == "cuda" else 2**16
    run = train("dies_in_sum=worker-1@4", "poisoned=worker-2@2", f"ballast={ballast}")
    assert pools(tmp_path) == [(3, 3), (2, 2), (3, 3)]
    assert [step for step in repeated_steps(tmp_path) if step <= 4] == [2, 4]
    assert max(event["redone"] for event in run.events("view")) <= 1
    assert [(event["step"], event["workers"]) for event in run.events("skipped")] == [(2, ["worker-2"])]
    before, after = passes(tmp_path)[4]["memory"], passes(tmp_path)[-1]["memory"]
    assert after - before < 2 * ballast if device == "cuda" else before == after == 3
    status = json.loads((run.out / "status.json").read_text())
    assert [worker["sums_on_gpu"] for worker in status["workers"]] == [True] * 3
    assert "sum the gradients on their GPUs" in run.output
    assert sum(server["bytes_held"] for server in status["servers"]) <= 2**21


@slow
def test_a_step_counts_for_a_worker_whose_block_has_gone_before_the_reply_came(train, tmp_path):
    train("misses_reply=worker-0@4", "dies=worker-1@5")
    assert 4 not in repeated_steps(tmp_path) and pools(tmp_path) == [(3, 3), (2, 2), (3, 3)]


@slow
def test_a_worker_that_wakes_in_mid_sum_harms_nobody(train, tmp_path):
    train("freezes_in_sum=worker-1@4", session_timeout=4)
    assert (tmp_path / "woke").exists() and (2, 2) in pools(tmp_path)


@slow
def test_the_last_worker_keeps_its_gradient_on_the_gpu(train, tmp_path):
    train("dies=worker-1@4", workers=2)
    assert pools(tmp_path) == [(2, 2), (1, 1), (2, 2)]


@slow
def test_a_wrong_sum_of_known_values_falls_back_before_any_pass(train, tmp_path):
    run = train("writes_nothing=worker-1", workers=2)
    assert pools(tmp_path) == [(0, 2)] and not repeated_steps(tmp_path)
    assert len(run.events("warning")) == 1
    assert "(a sum of known values came out wrong), so gradients on" in run.output


@slow
def test_a_failure_of_the_device_falls_back_in_mid_run(train, tmp_path):
    run = train("fails_in_sum=worker-1@4", workers=2)
    assert pools(tmp_path) == [(2, 2), (0, 2)] and "the bus is on fire" in run.output


@slow
def test_a_job_that_is_one_pool_takes_exact_steps_whatever_its_codec(train, tmp_path):
    run = train(workers=2, sync={"codec": "onebit"})
    assert pools(tmp_path) == [(2, 2)] and "steps are exact, and sync.codec: onebit has no work" in run.output
    assert json.loads((run.out / "status.json").read_text())["codec"] == "none"


@slow
def test_a_pool_beside_another_worker_packs_its_sum(train, tmp_path):
    faults = "unable=worker-2", "poisoned=worker-1@3", "overlap=on", "adds_gradient=worker-1@2"
    run = train(*faults, "error=1e-4", sync={"codec": "int8"})
    assert pools(tmp_path) == [(2, 3)] and "changed a gradient that had left" in run.output
    assert json.loads((run.out / "status.json").read_text())["codec"] == "int8"


@slow
def test_the_key_switches_it_off(train, tmp_path):
    run = train(workers=2, sum_on_gpus=False)
    assert pools(tmp_path) == [(0, 2)] and "on their GPUs" not in run.output


@slow
@pytest.mark.parametrize("more", [(), ("overlap=on", "adds_gradient=worker-1@2")])
def test_a_pool_beside_another_worker_that_dies_and_comes_back(more, train, tmp_path):
    run = train("unable=worker-2", "dies=worker-2@6", "poisoned=worker-1@3", *more)
    assert pools(tmp_path) == [(2, 3), (2, 2), (2, 3)] and 2 not in repeated_steps(tmp_path)
    assert [event["workers"] for event in run.events("skipped")] == [["worker-1"]]
    assert ("changed a gradient that had left" in run.output) == bool(more)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 3, 64])
def test_the_kernel_sums_within_its_span_and_names_what_is_not_finite(count):
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    device, span = TorchDevice(torch.device("cuda", 0)), slice(16, 4160)
    blocks, descriptors = zip(*(device.allocate(5000) for _ in range(count)), strict=True)
    mapped = [device.open(descriptor, 5000) for descriptor in descriptors]
    tensors, values, scales = [*map(device.tensor, blocks)], torch.randn(count, 5000), torch.rand(count)
    for tensor, own in zip(tensors, values, strict=True):
        tensor.copy_(own)
    device.synchronize()
    parts = [block.part(span) for block in mapped]
    assert device.average(parts, scales.tolist(), parts) is None
    values[:, span] = scales @ values[:, span]
    torch.testing.assert_close(torch.stack(tensors).cpu(), values)
    tensors[-1][span.stop - 1] = torch.inf
    device.synchronize()
    assert device.average(parts, scales.tolist(), parts[:1]) == [count - 1]
    for block in (*blocks, *mapped):
        device.free(block)
    for descriptor in descriptors:
        os.close(descriptor)
