"""What a worker relies on: splits, repeatability, the order of `ready`, and bounded memory."""

import gc
import itertools
import weakref

import numpy as np
import pytest

from pscluster.common.errors import InputError
from pscluster.common.spec.model import ModelSpec
from pscluster.worker.data.samples.form import Form
from pscluster.worker.engine.base.seeds import augmentation, derive_key
from pscluster.worker.engine.devices import open_device
from pscluster.worker.engine.execute import program
from pscluster.worker.engine.execute.feed import Resident, Samples
from pscluster.worker.engine.execute.memory import MemoryPlan
from pscluster.worker.engine.execute.net import Net, Position
from pscluster.worker.engine.graph.build import build_graph
from pscluster.worker.engine.graph.stages import Schedule
from tests.worker.engine.rig import LENET, RESIDUAL, SEED, Rig, assert_close, dropout_mask

IMAGE = (3, 10, 10)
WITHOUT_BATCH_NORM = [layer for layer in RESIDUAL if layer["type"] != "batch_norm"]


def test_parts_of_1_7_and_24_equal_a_batch_of_32(device):
    rig = Rig(device, WITHOUT_BATCH_NORM, IMAGE)
    batch = rig.batch(32)
    whole, totals = rig.gradients(batch), rig.net.take_totals()
    for name, value in rig.gradients(batch, parts=[1, 7, 24]).items():
        assert_close(value, whole[name], name)
    assert rig.net.take_totals() == pytest.approx(totals, rel=1e-5)


def test_passes_average_batch_norm_statistics_by_their_sizes(device):
    rig = Rig(device, [{"type": "batch_norm", "name": "bn", "momentum": 1}], (4,), "mse")
    batch = rig.batch(32)
    result = rig.gradients(batch, parts=[1, 7, 24])
    x = batch["data"]
    mean = rig.initial["bn.running_mean"] + x[1:].sum(0)
    variance = rig.initial["bn.running_var"] + 7 * x[1:8].var(0, ddof=1) + 24 * x[8:].var(0, ddof=1)
    assert_close(result["bn.running_mean"], mean / 32)
    assert_close(result["bn.running_var"], variance / 32)


@pytest.mark.parametrize(
    ("layers", "shape"), [(LENET, (28, 28)), (RESIDUAL, IMAGE)], ids=["lenet", "residual"]
)
def test_two_runs_give_the_same_bits_whatever_came_before(device, layers, shape):
    fresh, used = Rig(device, layers, shape), Rig(device, layers, shape)
    batch = fresh.batch(64)
    used.gradients(used.batch(70))
    used.net.take_totals()
    np.testing.assert_equal(used.gradients(batch), fresh.gradients(batch))
    assert used.net.take_totals() == fresh.net.take_totals()


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(program, "SEGMENT_BYTES", 1)


def test_a_ready_tensor_is_finished_and_its_parameter_is_free(device, small_segments):
    rig = Rig(device, RESIDUAL, IMAGE)
    batch = rig.batch(6)
    expected = rig.gradients(batch, ready=lambda _: None)
    order, seen = [], {}

    def ready(tensors):
        for index in tensors:
            order.append(index)
            seen[rig.graph.tensors[index].name] = device.to_host(rig.grads[index])
            rig.params[index].fill(np.nan)

    for grad in rig.grads:
        grad.fill(np.nan)
    rig.gradients(batch, ready=ready)
    assert order == list(reversed(range(len(rig.params))))
    np.testing.assert_equal(seen, expected)


def test_forward_runs_ahead_only_on_the_tensors_that_it_is_given(device, small_segments):
    rig = Rig(device, LENET, (28, 28))
    batch = rig.batch(4)
    expected, values = rig.gradients(batch), list(rig.initial.values())
    for dropped in (True, False):
        for param in rig.params:
            param.fill(np.nan)
        own = rig.net.begin(
            rig.params, rig.grads, rig.batch(4) if dropped else batch, Position(3, 0, 1 / 4), split=True
        )
        for count, value in enumerate(values[: 4 if dropped else None], 1):
            device.upload(value, rig.params[count - 1])
            own.run_forward(lambda tensors, count=count: all(index < count for index in tensors))
        own.drop() if dropped else own.finish()
    np.testing.assert_equal(rig.by_name(rig.grads), expected)
    assert rig.net.take_totals()["samples"] == 8


def test_the_batch_may_be_overwritten_as_soon_as_the_call_returns(device):
    rig = Rig(device, LENET, (28, 28))
    batch = rig.batch(64)
    expected = rig.gradients(batch)
    for attempt in range(8):
        lent = {name: array.copy() for name, array in batch.items()}
        rig.net.begin(rig.params, rig.grads, lent, Position(3, 0, 1 / 512), accumulate=attempt > 0).finish()
        lent["data"][:], lent["label"][:] = np.nan, 0
    for name, value in rig.by_name(rig.grads).items():
        assert_close(value, expected[name], name)


def test_each_phase_has_its_own_totals_and_taking_them_resets_them(device):
    rig = Rig(device, RESIDUAL, IMAGE)
    batch = rig.batch(6)
    rig.net.evaluate(rig.params, batch)
    expected = rig.net.take_totals("test")
    assert rig.net.take_totals("test") == {"samples": 0, "loss": 0, "accuracy": 0}
    rig.net.evaluate(rig.params, batch)
    rig.gradients(rig.batch(5))
    assert rig.net.take_totals("test") == expected


def test_an_outgrown_block_is_freed_without_a_garbage_collection(cpu):
    rig = Rig(cpu, RESIDUAL, IMAGE)
    gc.disable()
    try:
        rig.gradients(rig.batch(2), ready=lambda tensors: None)
        memory = weakref.ref(rig.net._block.base)
        rig.gradients(rig.batch(32))
        assert memory() is None
    finally:
        gc.enable()


def test_smaller_batches_need_no_more_memory(device):
    rig = Rig(device, RESIDUAL, IMAGE)
    rig.gradients(rig.batch(32))
    held = rig.net.buffer_bytes
    for n in (7, 1, 24, 32):
        rig.gradients(rig.batch(n))
    assert rig.net.buffer_bytes == held


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("phase", ["train", "test"])
def test_buffers_share_memory_only_if_their_lives_do_not_meet(cpu, gpu, phase):
    graph = Rig(cpu, RESIDUAL, (3, 200, 200)).graph
    plan = MemoryPlan(Schedule(graph, phase, gpu=gpu, precision="fp32"), 64, accumulate=True)
    for (i, a), (j, b) in itertools.combinations(plan.buffers.items(), 2):
        apart = plan.offsets[i] + a.nbytes <= plan.offsets[j] or plan.offsets[j] + b.nbytes <= plan.offsets[i]
        assert apart or a.last < b.first or b.last < a.first
    assert plan.nbytes < 0.6 * sum(buffer.nbytes for buffer in plan.buffers.values())


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"gain": np.float32([0.5])},
        {"mean": np.float32([1, 2, 3]), "gain": np.float32([4, 5, 6]), "crop": (4, 5), "corner": "top_left"},
        {"mean": np.arange(3 * 7 * 9, dtype=np.float32), "crop": (4, 5), "corner": "random", "mirror": True},
        {"crop": (4, 5), "mirror": True},
    ],
)
def test_stored_samples_are_centred_cropped_and_mirrored_on_the_device(device, dtype, keys):
    form, stored = Form((3, 7, 9), dtype, **keys), np.random.default_rng(0).integers(256, size=(40, 3, 7, 9))
    net = Net(
        build_graph(ModelSpec(layers=[{"type": "identity"}], loss="none"), form.input.shape), device, SEED
    )
    feed = Resident(
        device, {"data": form}, lambda rows, out: np.copyto(out["data"], stored[rows], "unsafe"), 40
    )
    rows = np.arange(39, 7, -1)
    found = net.predict([], Samples(feed, rows), first=5)["identity1"]
    draws = augmentation(form, derive_key(SEED, "data"), 5, len(rows))
    whole = stored[rows] - np.reshape(
        keys.get("mean", 0), (-1, 7, 9) if "mirror" in keys and "mean" in keys else (-1, 1, 1)
    )
    whole = whole * np.reshape(keys.get("gain", 1), (-1, 1, 1))
    height, width = form.input.shape[1:]
    for image, source, (top, left, mirrored) in zip(found, whole, draws, strict=True):
        np.testing.assert_equal(
            image, source[:, top : top + height, left : left + width][..., :: 1 - 2 * mirrored]
        )
    corners = {"random": {(y, x) for y in range(4) for x in range(5)}, "top_left": {(0, 0)}}
    many = augmentation(form, 1, 0, 500)
    assert set(map(tuple, many[:, :2])) == corners.get(form.corner, {(1, 2) if form.crop else (0, 0)})
    assert many[:, 2].mean() == pytest.approx(form.mirror / 2, abs=0.1)


def test_nan_in_one_pixel_reaches_the_loss_and_the_gradient(device):
    layers = [{"type": "pool", "kernel": 2}, {"type": "relu"}, {"type": "dense", "units": 3}]
    rig = Rig(device, layers, IMAGE)
    batch = rig.batch(2)
    batch["data"][1, 0, 0, 1] = np.nan
    assert np.isnan(rig.gradients(batch)["dense1.bias"]).all()
    assert np.isnan(rig.net.take_totals()["loss"])


def test_long_columns_are_summed_accurately(device):
    matrix = np.random.default_rng(0).random((1_100_000, 3), np.float32)
    sums = device.from_host(np.zeros(3, np.float32))
    device.column_sums(device.from_host(matrix), sums)
    np.testing.assert_allclose(device.to_host(sums), matrix.sum(0, np.float64), rtol=1e-6)


def test_dropout_masks_are_independent_across_seeds_steps_layers_and_samples():
    usual = {"seed": SEED, "step": 3, "layer": "drop", "first": 0, "shape": (200, 500), "rate": 0.3}
    mask = dropout_mask(**usual)
    assert mask.mean() == pytest.approx(0.7, abs=0.01)
    for change in ({"seed": SEED + 1}, {"step": 4}, {"layer": "drop2"}, {"first": 1}):
        assert (mask & dropout_mask(**usual | change)).mean() == pytest.approx(0.49, abs=0.01), change
    assert (mask[:, 1:] & mask[:, :-1]).mean() == pytest.approx(0.49, abs=0.01)


@pytest.mark.parametrize(("shape", "labels"), [((2, 5), [0, 1]), ((0, 4), []), ((2, 4), [0])])
def test_a_malformed_batch_is_refused(cpu, shape, labels):
    rig = Rig(cpu, [{"type": "dense", "units": 3}], (4,))
    with pytest.raises(ValueError, match="expected one or more samples of"):
        rig.net.evaluate(
            rig.params, {"data": np.zeros(shape, np.float32), "label": np.array(labels, np.int64)}
        )


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_that_is_no_class_makes_the_step_not_finite(device, label):
    rig = Rig(device, [{"type": "dense", "units": 3}], (4,))
    assert np.isnan(rig.gradients(rig.batch(2) | {"label": np.array([0, label])})["dense1.bias"]).all()
    assert np.isnan(rig.net.take_totals()["loss"])


@pytest.mark.parametrize(
    ("name", "threads", "message"),
    [("gpu", 1, "unknown device 'gpu'"), ("cuda:-1", 1, "unknown device"), ("cpu", 0, "at least 1 thread")],
)
def test_a_bad_device_is_refused(name, threads, message):
    with pytest.raises(InputError, match=message):
        open_device(name, threads)


@pytest.mark.gpu
def test_an_absent_gpu_is_refused(gpu):
    with pytest.raises(InputError, match="there is no GPU 99"):
        open_device("cuda:99", 1)
