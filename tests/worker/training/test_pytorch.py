"""Each mode and codec with a PyTorch script, on real processes."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pscluster.common.stored.checkpoint_format import WEIGHTS
from pscluster.worker.training.sample_order import BatchOrder
from tests.worker.training.outer import train_locally
from tests.worker.training.test_change_of_codec import changing_codecs
from tests.worker.training.train import BATCH, OPTIMIZERS, SAMPLES, STEPS, build, rate

SCRIPT = Path(__file__).with_name("train.py")
slow = pytest.mark.slow


def locally(name, outer, workers, period):
    """With one worker and averaging, that is the plain loop."""
    data, nets = build("cpu")[0], [build("cpu")[1] for _ in range(workers)]

    def step(worker, optimizer, number, indices):
        def backward():
            optimizer.zero_grad()
            loss = nets[worker](data[indices])
            loss.backward()
            return loss

        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * rate(number)
        optimizer.step(backward)

    batches = [BatchOrder(SAMPLES, BATCH, 0).indices(number) for number in range(STEPS)]
    train_locally(outer, nets, lambda net: OPTIMIZERS[name](net.parameters()), step, batches, period)
    return {key: param.detach() for key, param in nets[0].named_parameters()}


@pytest.fixture
def train(device, launch, script_job, tmp_path):
    def run(sync, *arguments, env=None):
        cluster = {"workers": 2, "servers": 2, "replicas": 2}
        cluster |= {"update": "servers"} if "served" in arguments else {}
        cluster |= {"sum_on_gpus": False} if "codec" in sync or env else {}
        job = script_job(SCRIPT, [tmp_path, *arguments], device, sync=sync, cluster=cluster)
        finished = launch(job, env=env or {}).wait()
        weights, start = load_file(finished.out / "model.safetensors"), build("cpu")[1].state_dict()
        copies = list(tmp_path.glob(f"{finished.result['steps']}-*.safetensors"))
        assert copies or "break" in arguments
        for path in copies if "break" not in arguments else ():
            torch.testing.assert_close(load_file(path), weights, rtol=0, atol=0)
        for name in ("frozen.weight", "unused.weight"):
            assert torch.equal(weights[name], start[name])
        assert weights["watch.num_batches_tracked"] > 5
        assert 0.01 < weights["watch.running_mean"].abs().max() < 1
        return finished, weights

    return run


def miss(weights, exact):
    start = build("cpu")[1].up.weight.detach()
    return float((weights["up.weight"] - exact["up.weight"]).norm() / (exact["up.weight"] - start).norm())


@pytest.mark.parametrize(
    ("name", "outer", "flags"),
    [
        ("radam", "diloco", ["scaler"]),
        pytest.param("sgd", "block_momentum", ["loader"], marks=slow),
        pytest.param("sgd", "elastic", [], marks=slow),
        pytest.param("lbfgs", "average", [], marks=slow),
    ],
)
def test_local_mode_runs_any_optimiser_and_equals_its_formula(name, outer, flags, train):
    _, weights = train({"mode": "local", "outer": outer, "period": 4}, name, *flags)
    expected = locally(name, outer, 2, 4)
    tolerance = 1e-3 if name == "lbfgs" else 1e-5
    torch.testing.assert_close({key: weights[key] for key in expected}, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("sync", "flags", "most"),
    [
        ({"codec": "onebit", "exact_steps": 5}, ["overlap", "kill"], 0.4),
        pytest.param({"codec": "onebit", "exact_steps": 5}, ["overlap", "kill", "served"], 0.4, marks=slow),
        pytest.param({"codec": "int8"}, ["nan"], 0.1, marks=slow),
        pytest.param({"codec": "int4"}, ["served"], 0.1, marks=slow),
        ({"mode": "async", "codec": "bf16"}, ["loader", "kill", "overlap"], 0.7),
        pytest.param({"codec": "bf16"}, ["scaler"], 0.002, marks=slow),
        pytest.param({"mode": "async", "group_size": 2}, ["loader"], 1e-5, marks=slow),
        pytest.param({"mode": "async"}, ["scaler", "nan"], 0.7, marks=slow),
        pytest.param(
            {"mode": "local", "outer": "average", "period": 3, "codec": "onebit"}, ["nan"], 0.7, marks=slow
        ),
        pytest.param({"mode": "local", "outer": "elastic", "period": 3}, ["kill"], 0.7, marks=slow),
    ],
    ids=str,
)
def test_a_lossy_mode_stays_near_the_plain_loop(sync, flags, most, train):
    run, weights = train(sync, "sgd", *flags)
    assert miss(weights, locally("sgd", "average", 1, STEPS)) < most
    assert len(run.events("left")) == ("kill" in flags)
    assert [event["workers"] for event in run.events("skipped")] == [["worker-1"]] * ("nan" in flags)


@slow
@pytest.mark.parametrize("mode", ["async", "local"])
def test_a_break_ends_the_job(mode, train):
    run, _ = train({"mode": mode}, "sgd", "break")
    assert (16 if mode == "local" else 30) <= run.result["steps"] <= STEPS


@pytest.mark.parametrize(
    ("codec", "most", "flags"), [pytest.param("int8", 0.02, ["unlike"], marks=slow), ("int4", 0.1, [])]
)
def test_a_codec_goes_with_any_optimiser_and_only_other_weights_are_fetched(codec, most, flags, train):
    run, weights = train({"codec": codec}, "radam", "fetches", *flags)
    assert 1e-5 < miss(weights, locally("radam", "average", 1, STEPS)) < most
    assert "the workers run the optimiser" in run.output
    (fetched,) = re.findall(r"fetched \[.*", run.output)
    assert (WEIGHTS in fetched) == bool(flags)


@slow
def test_a_codec_gives_the_same_bits_with_overlap_and_a_step_that_is_sent_again(train, tmp_path):
    _, calm = train({"codec": "int4"}, "sgd", "adds")
    for path in (tmp_path / "fired", *tmp_path.glob("*.safetensors")):
        path.unlink()
    run, troubled = train({"codec": "int4"}, "sgd", "adds", "overlap")
    assert "changed a gradient that had left during backward" in run.output
    torch.testing.assert_close(troubled, calm, rtol=0, atol=0)


@pytest.mark.parametrize("flags", [["sgd"], pytest.param(["sgd", "served"], marks=slow)], ids=str)
def test_a_script_follows_views_that_change_the_codec(flags, train, tmp_path):
    codecs = ["none", "bf16", "int8"]
    run, weights = train({}, *flags, "dawdle", env=changing_codecs(tmp_path, codecs))
    assert 1e-5 < miss(weights, locally("sgd", "average", 1, STEPS)) < 0.02
    assert all(f"the codec is now {codec}" in run.output for codec in codecs)
    assert run.events("restarted") == []


@slow
def test_a_run_whose_servers_updated_with_a_codec_resumes_on_the_workers(launch, script_job, tmp_path):
    job = script_job(SCRIPT, [tmp_path, "sgd"], sync={"codec": "bf16"}, cluster={"workers": 2})
    first = launch(job, cluster__update="servers", train__steps=20).wait()
    second = launch(job, "--resume", out=first.out).wait()
    assert second.result["steps"] == STEPS
    assert "the servers run the optimiser" in first.output
    assert "the workers run the optimiser" in second.output and "step 20" in second.output
    weights = load_file(second.out / "model.safetensors")
    assert miss(weights, locally("sgd", "average", 1, STEPS)) < 0.002


@slow
def test_a_finished_elastic_run_resumes_with_its_model_and_a_frozen_layer_keeps_its_change(
    train, launch, tmp_path
):
    run, weights = train({"mode": "local", "outer": "elastic"}, "sgd", "freeze")
    assert not torch.equal(weights["up.weight"], build("cpu")[1].up.weight)
    earlier = set(tmp_path.glob("*.safetensors"))
    launch(run.out, "--resume", out=run.out).wait()
    first, _ = set(tmp_path.glob("*.safetensors")) - earlier
    torch.testing.assert_close(load_file(first), weights, rtol=0, atol=0)
