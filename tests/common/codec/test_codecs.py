"""The kernels against the formulas in NumPy, and the GPU's against the CPU's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pscluster.common.codec import onebit
from pscluster.common.codec.feedback import Attempt
from pscluster.common.codec.gpu import GpuCodec
from pscluster.common.codec.host import HostCodec
from pscluster.common.model.plan import GRAIN, Plan
from pscluster.common.model.tensors import TensorSpec

TENSORS = (
    TensorSpec("odd", (4099,)),
    TensorSpec("small", (4095,)),
    TensorSpec("empty", (0,)),
    TensorSpec("wide", (70, 131)),
    TensorSpec("statistic", (5000,), "buffer"),
    TensorSpec("counter", (3,), "bytes", dtype="I64"),
)
PLAN = Plan(TENSORS, 3 * GRAIN)
FIRST = Attempt(1, 0)
CODECS = pytest.mark.parametrize("name", ["bf16", "int8", "int4", "onebit"])
BLOCKS = {"int8": (127, 512), "int4": (7, 64)}
"""The largest code, and the values that share a scale."""


def noise(seed, plan=PLAN):
    random, flat = np.random.default_rng(seed), np.zeros(plan.size, np.float32)
    for tensor, view in zip(plan.tensors, plan.split(flat), strict=True):
        view[...] = (
            random.integers(0, 256, view.shape) if tensor.kind == "bytes" else random.normal(size=view.shape)
        )
    return flat


def quantised(name, flat, plan=PLAN):
    result = flat.copy()
    for chunk in plan.chunks:
        for index, start, stop, _ in plan.segments[chunk]:
            tensor, values = plan.tensors[index], result[plan.span(chunk)][start:stop]
            if tensor.kind == "param" and name == "bf16":
                mantissas, exponents = np.frexp(values)
                values[:] = np.ldexp(np.round(mantissas * 256) / 256, exponents)
            elif tensor.kind == "param" and name in BLOCKS and tensor.size >= 1024:
                levels, size = BLOCKS[name]
                for block in np.split(values, range(size, len(values), size)):
                    scale = np.abs(block).max() / np.float32(levels)
                    if name == "int4":
                        mantissa, exponent = np.frexp(scale)
                        scale = np.ldexp(np.ceil(mantissa * 256) / 256, exponent)
                    block[:] = np.round(block * (1 / scale)) * scale
            elif tensor.kind == "param" and name == "onebit" and tensor.size >= 4096:
                for run in np.split(values, range(512, len(values), 512)):
                    for side in (run >= 0, run < 0):
                        run[side] = run[side].mean() if side.any() else 0
    return result


def encoded(encoder, codec, flat, attempt=FIRST, absent=()):
    packed = np.zeros(codec.offsets[-1], np.float32)
    for chunk in codec.plan.chunks:
        encoder.encode(attempt, chunk, flat[codec.plan.span(chunk)], absent, packed[codec.span(chunk)])
    return packed


def decoded(codec, packed):
    flat = np.full(codec.plan.size, np.nan, np.float32)
    for chunk in codec.plan.chunks:
        codec.accumulate(chunk, packed[codec.span(chunk)], 1, flat[codec.plan.span(chunk)], first=True)
    return flat


def test_the_published_example_of_one_bit(monkeypatch):
    monkeypatch.setattr(onebit, "SMALLEST", 0)
    codec = HostCodec(Plan([TensorSpec("x", (5,))], GRAIN), "onebit")
    encoder = codec.encoder()
    packed = encoded(encoder, codec, np.array([0.5, -1, 1.5, -3, 0, *[0] * 11], np.float32))
    assert packed[:2] == pytest.approx([2 / 3, -2])
    assert packed.view(np.uint32)[2] & 31 == 0b10101
    assert encoder._residuals[0] == pytest.approx([-1 / 6, 1, 5 / 6, -1, -2 / 3, *[0] * 11], abs=1e-7)


@CODECS
@given(sizes=st.lists(st.integers(0, 9000), min_size=1, max_size=4), pages=st.integers(1, 9))
def test_a_push_is_the_formula_for_any_tensors_and_chunks(name, sizes, pages):
    plan = Plan(
        [TensorSpec(f"t{i}", (size,)) for i, size in enumerate(sizes)] + [*TENSORS[-2:]], pages * GRAIN
    )
    codec, flat = HostCodec(plan, name), noise(0, plan)
    assert codec.offsets[-1] <= plan.size
    found = decoded(codec, encoded(codec.encoder(), codec, flat))
    np.testing.assert_allclose(found, quantised(name, flat, plan), rtol=1e-6 if name == "onebit" else 0)


@CODECS
def test_what_a_push_misses_goes_with_later_ones_until_the_view_changes(name):
    codec = HostCodec(PLAN, name)
    encoder, steps = codec.encoder(), [noise(seed) for seed in range(20)]
    sent = sum(decoded(codec, encoded(encoder, codec, flat)) for flat in steps)
    assert np.abs(encoder._residuals[0]).max() > 1e-3
    np.testing.assert_allclose(sent + encoder._residuals[0], sum(steps), atol=2e-5)

    kept = PLAN.split(encoder._residuals[0].copy())[3]
    found = decoded(codec, encoded(encoder, codec, steps[0], absent=[3, 4]))
    assert not PLAN.split(found)[3].any()
    assert (PLAN.split(encoder._residuals[0])[3] == kept).all()
    assert (PLAN.split(found)[4] == PLAN.split(steps[0])[4]).all(), "others' buffers are averaged with it"

    fresh = encoded(codec.encoder(), codec, steps[0])
    assert encoded(encoder, codec, steps[0], Attempt(2, 20)).tobytes() == fresh.tobytes()


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_codecs_residual_stays_within_its_bound(name):
    """No value exceeds 1 here. The scale of int4 is rounded up, by at most one part in 128."""
    codec, random, (levels, _) = HostCodec(PLAN, name), np.random.default_rng(0), BLOCKS[name]
    encoder, largest = codec.encoder(), 0
    for step in range(200):
        flat = noise(step)
        for view in PLAN.split(flat)[:4]:
            view[...] = random.uniform(-1, 1, view.shape) if step % 2 else random.choice([-1, 1], view.shape)
        encoded(encoder, codec, flat)
        largest = max(largest, np.abs(encoder._residuals).max())
    assert 0.9 < largest * (2 * levels - 1) <= (1.009 if name == "int4" else 1.0001)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("size", [0, 1e-38, 1e-20, 1e30])
def test_a_block_codec_takes_values_of_any_size(name, size):
    codec, flat = HostCodec(PLAN, name), noise(0)
    wide = PLAN.split(flat)[3]
    wide *= np.float32(size)
    found = PLAN.split(decoded(codec, encoded(codec.encoder(), codec, flat)))[3]
    assert np.abs(found - wide).max() <= max(np.abs(wide).max() / 13, 1e-30)


@CODECS
def test_a_step_that_is_sent_again_keeps_the_residual_and_adds_nothing_twice(name):
    codec = HostCodec(PLAN, name)
    calm, troubled = codec.encoder(), codec.encoder(repeats=True)
    for step in range(4):
        expected = encoded(calm, codec, noise(step), Attempt(1, step))
        if step:  # Only some chunks have left early, and with a gradient that the script then dropped.
            spoilt = np.where(np.arange(PLAN.size) < 4099, np.float32(np.nan), noise(9))[PLAN.span(0)]
            troubled.encode(Attempt(step, step), 0, spoilt, (), np.empty(codec.length(0), np.float32))
        found = encoded(troubled, codec, noise(step), Attempt(step + 1, step))
        assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("attempt", [Attempt(2, 0), Attempt(2, 3, skipped=(2,))], ids=["back", "not finite"])
def test_a_residual_of_steps_that_were_undone_is_forgotten(attempt):
    codec = HostCodec(PLAN, "int4")
    encoder, fresh = codec.encoder(repeats=True), encoded(codec.encoder(), codec, noise(0))
    for step in range(3):
        encoded(encoder, codec, noise(step), Attempt(1, step))
    assert encoded(encoder, codec, noise(0), attempt).tobytes() == fresh.tobytes()


@CODECS
def test_workers_follow_the_published_weights_bit_for_bit_and_those_reach_the_master(name):
    codec, master = HostCodec(PLAN, name), noise(1)
    published, workers = noise(2), noise(2)
    for _ in range(150):
        for chunk in PLAN.chunks:
            span = PLAN.span(chunk)
            change = codec.publish(chunk, master[span], published[span], published[span])
            codec.advance(chunk, change, workers[span], workers[span])
        assert workers.tobytes() == published.tobytes()
    assert np.abs(published - master).mean() < 0.01


@CODECS
@pytest.mark.parametrize("bits", [0x7F800000, 0xFF800000, 0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_what_is_not_finite_stays_so(name, bits):
    codec, flat = HostCodec(PLAN, name), noise(3)
    flat.view(np.uint32)[4098] = bits
    assert not np.isfinite(decoded(codec, encoded(codec.encoder(), codec, flat))).all()


@pytest.mark.parametrize(("name", "words"), [("int8", 129), ("int4", 68), ("onebit", 18)])
def test_the_words_for_512_values(name, words):
    codec = HostCodec(Plan([TensorSpec("large", (1 << 20,))], 1 << 18), name)
    assert codec.offsets[-1] == (1 << 20) * words // 512


@pytest.fixture(params=["cupy", "torch"])
def gpu(request):
    library = pytest.importorskip(request.param)
    if request.param == "cupy":
        from pscluster.worker.engine.train.gpu_transfer import CupyGpu

        return CupyGpu(), library.cuda.runtime.deviceSynchronize
    if not library.cuda.is_available():
        pytest.skip("no GPU")
    from pscluster.worker.torch.update.codec_gpu import TorchGpu

    return TorchGpu(library.device("cuda", 0)), library.cuda.synchronize


@pytest.mark.gpu
@CODECS
@pytest.mark.parametrize("repeats", [False, True])
def test_a_gpu_packs_and_unpacks_as_the_cpu_does(name, repeats, gpu):
    (gpu, synchronize), codec = gpu, HostCodec(PLAN, name)
    on_gpu, encoder = GpuCodec(gpu, codec, repeats=repeats), codec.encoder(repeats=repeats)
    gradient, weights = gpu.zeros(PLAN.size), gpu.zeros(PLAN.size)
    expected, found = np.zeros((2, PLAN.size), np.float32)
    attempts = [*(Attempt(1, step) for step in range(3)), Attempt(2, 2), Attempt(2, 3), Attempt(3, 1)]
    for seed, attempt in enumerate(attempts):
        absent = (3,) if seed == 1 else ()
        flat, packed = noise(seed), np.zeros(codec.offsets[-1], np.float32)
        gpu.upload(flat, gradient)
        for chunks in (PLAN.chunks[2::3], [c for c in PLAN.chunks if c % 3 < 2]):
            on_gpu.encode(attempt, chunks, gradient, absent, packed)
        synchronize()
        on_cpu = encoded(encoder, codec, flat, attempt, absent)
        assert name == "onebit" or packed.tobytes() == on_cpu.tobytes()
        theirs = decoded(codec, on_cpu)
        np.testing.assert_allclose(decoded(codec, packed), theirs, rtol=0, atol=1e-5 * (name == "onebit"))
        on_gpu.receive(PLAN.chunks, packed)
        on_gpu.advance(PLAN.chunks, weights)
        for chunk in PLAN.chunks:
            own = expected[PLAN.span(chunk)]
            codec.advance(chunk, packed[codec.span(chunk)], own, own)
        gpu.download(weights, found)
        synchronize()
        assert (found == expected).all()
    flat[7] = np.nan
    gpu.upload(flat, gradient)
    on_gpu.encode(Attempt(3, 5), PLAN.chunks, gradient, (), packed)
    synchronize()
    assert not np.isfinite(decoded(codec, packed)).all()
