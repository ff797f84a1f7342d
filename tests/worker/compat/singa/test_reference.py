"""A few steps of each algorithm, from the files on, against SINGA's formulas in float64."""

from pathlib import Path

import numpy as np
import pytest

from pscluster.deploy.placement.devices import look
from pscluster.worker.engine.base import seeds
from tests.harness import assert_close
from tests.worker.compat.singa.rig import (
    Training,
    classifier,
    conf,
    dense,
    layer,
    param,
    random_records,
    records,
    write_records,
)

torch = pytest.importorskip("torch")
F = torch.nn.functional


def leaves(weights):
    return {
        name: torch.tensor(value, dtype=torch.float64, requires_grad=True) for name, value in weights.items()
    }


def plain(weights):
    return {name: value.detach().numpy() for name, value in weights.items()}


def gradients(loss, weights):
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


def convolutional_job():
    """Two workers, so that the clipped gradient is a sum. Returns the conf and its float64 twin."""
    pixels, labels = random_records("train.bin", 10, (3, 9, 10))
    mean = pixels.mean(axis=0, dtype=np.float32)
    write_records("mean.bin", [mean])
    store = 'batchsize: 4 shape: 3 shape: 9 shape: 10 mean_file: "mean.bin" mean_value: 7 std_value: 64'
    filters = "convolution_conf { num_filters: 4 kernel_x: 2 pad: 1 }"
    layers = [
        layer("loss", "kSoftmaxLoss", "ip", "data", more="softmaxloss_conf { scale: 2 }"),
        dense("ip", "real", 3),
        records(store),
        layer(
            "conv", "kCudnnConv", "data", more=filters + param("w") + param("b", "lr_scale: 2 wd_scale: 0")
        ),
        layer("max", "kPooling", "conv", more="pooling_conf { kernel: 2 }"),
        layer("lrn", "kLRN", "max", more="lrn_conf { local_size: 3 knorm: 2 }"),
        layer("tanh", "kSTanh", "lrn"),
        layer("all", "kCPooling", "tanh", more="pooling_conf { pool: AVG pad: 1 stride: 1 }"),
        layer("real", "kCudnnPool", "all", more="pooling_conf { pool: AVG pad: 1 }"),
    ]
    updater = """updater { type: kNesterov momentum: 0.9 weight_decay: 0.01 clip_low: -0.1 clip_high: 0.2
        learning_rate { type: kExponential base_lr: 0.2 exponential_conf { change_freq: 3 } } }"""

    def reference(initial):
        w, history, losses, clipped = leaves(initial), dict.fromkeys(initial, 0), [], 0
        for step in range(4):
            total, parts = dict.fromkeys(w, 0), []
            for rows in (np.arange(4 * step, 4 * step + 4) % 10).reshape(2, 2):
                x = F.max_pool2d(
                    F.conv2d(torch.tensor((pixels[rows] - mean) / 64.0).double(), w["w"], w["b"], padding=1),
                    2,
                )
                squares = F.pad(x * x, (0, 0, 0, 0, 1, 1))
                x = x * (2 + (squares[:, :-2] + squares[:, 1:-1] + squares[:, 2:]) / 3) ** -0.75
                x = F.avg_pool2d(1.7159047 * torch.tanh(0.66666667 * x), 3, 1, 1)
                x = F.avg_pool2d(x, 3, 2, 1, count_include_pad=False).flatten(1)
                parts.append(2 * F.cross_entropy(x @ w["ip_w"].T + w["ip_b"], torch.tensor(labels[rows])))
                total = {name: total[name] + g for name, g in gradients(parts[-1], w).items()}
            losses.append(sum(parts).item() / 2)
            for name, summed in total.items():
                clipped += int((summed.clamp(-0.1, 0.2) != summed).sum())
                g = summed.clamp(-0.1, 0.2) / 2 + 0.01 * (name != "b") * w[name].detach()
                new = 0.9 * history[name] + 0.2 / 2 ** (step / 3) * (1 + (name == "b")) * g
                w[name].data -= 1.9 * new - 0.9 * history[name]
                history[name] = new
        assert clipped > 50
        return plain(w), losses

    return conf(layers, "cluster { nworkers_per_group: 2 }", updater=updater), reference


def test_back_propagation():
    path, reference = convolutional_job()
    training = Training(path)
    expected, losses = reference(training.weights)
    assert training.run() == pytest.approx(losses, rel=1e-5)
    assert_close(training.weights, expected, 2e-6)


@pytest.mark.slow
def test_two_workers_and_a_server_give_the_same_across_a_resume(launch):
    path, reference = convolutional_job()
    run = launch(path, "--resume", out=launch(path, train__steps=2).wait().out).wait()
    assert "from the checkpoint of step 2 with 2 workers and 1 server" in run.output
    assert_close(run.weights, reference(Training(path).weights)[0], 2e-6)


@pytest.mark.gpu
def test_one_worker_on_a_gpu_gives_the_same(launch):
    if not look().gpus or look().gpu_problem:
        pytest.skip("needs an NVIDIA GPU and a CUDA extra")
    path, reference = convolutional_job()
    run = launch(path, cluster="{gpus: [0]}").wait()
    assert "on its own" in run.output
    assert_close(run.weights, reference(Training(path).weights)[0], 1e-5)


@pytest.mark.slow
def test_hogwilds_groups_keep_their_momentum_and_add_their_changes(launch):
    pixels, labels = random_records("train.bin", 50, (6,))
    updater = "updater { type: kSGD momentum: 0.5 learning_rate { type: kFixed base_lr: 0.1 } }"
    top = "cluster { nworker_groups: 2 nserver_groups: 2 sync_freq: 2 }"
    path = conf(classifier(records("batchsize: 5 shape: 6 std_value: 255")), top, updater=updater)
    shared = leaves(Training(path).weights)
    histories = [dict.fromkeys(shared, 0) for _ in range(2)]
    for start in (0, 2):
        copies = [leaves(plain(shared)) for _ in histories]
        for step in (start, start + 1):
            for group, (w, history) in enumerate(zip(copies, histories, strict=True)):
                rows = np.arange(5) + 10 * step + 5 * group
                scores = torch.tensor(pixels[rows] / 255) @ w["ip_w"].T + w["ip_b"]
                for name, g in gradients(F.cross_entropy(scores, torch.tensor(labels[rows])), w).items():
                    history[name] = 0.5 * history[name] - 0.1 * g
                    w[name].data += history[name]
        shared = {name: old + sum(w[name] - old for w in copies) for name, old in shared.items()}
    assert_close(launch(path).wait().weights, plain(shared), 2e-6)


@pytest.mark.parametrize("mixed", [False, True], ids=["one loss", "with a softmax loss"])
def test_tied_weights_and_the_euclidean_loss_from_csv(mixed):
    x = np.random.default_rng(1).random((7, 5)).round(3)
    labels = np.arange(7) % 3
    Path("train.csv").write_text(
        "".join(";".join(map(str, [y, *row])) + "\n" for y, row in zip(labels, x, strict=True))
    )
    Path("mean.csv").write_text("0.1;0.2;0.3;0.4;0.5\n")
    store = 'backend: "textfile" path: "train.csv" separator: ";" batchsize: 3 shape: 5 mean_file: "mean.csv"'
    tied = 'innerproduct_conf { num_output: 5 transpose: true } param { name: "t" share_from: "code_w" }'
    layers = [
        layer("data", "kCSVInput", more=f"store_conf {{ {store} }}"),
        dense("code", "data", 3),
        layer("squash", "kCudnnActivation", "code", more="activation_conf { type: SIGMOID }"),
        layer("back", "kInnerProduct", "squash", more=tied + param("a")),
        layer("error", "kEuclideanLoss", "back", "data"),
        *[layer("loss", "kCudnnSoftmaxLoss", "code", "data")] * mixed,
    ]
    updater = """updater { type: kAdaGrad delta: 0.5 clip_low: -0.05 clip_high: 0.05 weight_decay: 0.1
        learning_rate { type: kInverseT inverset_conf { final_lr: 2 } } }"""
    training = Training(conf(layers, updater=updater))
    w, history, errors = leaves(training.weights), dict.fromkeys(training.weights, 0), []
    for step in range(4):
        rows = np.arange(3 * step, 3 * step + 3) % 7
        v = torch.tensor(x[rows] - [0.1, 0.2, 0.3, 0.4, 0.5])
        code = v @ w["code_w"].T + w["code_b"]
        errors.append(((torch.sigmoid(code) @ w["code_w"] + w["a"] - v) ** 2).sum() / 3)
        loss = errors[-1] / 2 + mixed * F.cross_entropy(code, torch.tensor(labels[rows]))
        for name, summed in gradients(loss, w).items():
            g = summed.clamp(-0.05, 0.05) / (1 + (name == "code_w")) + 0.1 * w[name].detach()
            history[name] += g * g
            w[name].data -= 0.01 / (1 + step / 2) * g / (history[name] + 1e-8).sqrt()
    losses = training.run()
    assert_close(training.weights, plain(w), 2e-6)
    assert mixed or losses == pytest.approx([error.item() for error in errors], rel=1e-5)


@pytest.mark.parametrize("form", ["one-hot", "embedding, no biases", "last step"])
def test_back_propagation_through_time(form):
    vocabulary, text = b"cab\n\xe9", np.random.default_rng(2).integers(0, 5, 100)
    Path("vocab.txt").write_bytes(vocabulary)
    Path("text.txt").write_bytes(bytes(vocabulary[index] for index in text))
    source = (
        'unroll_len: 1 char_rnn_conf { path: "text.txt" vocab_path: "vocab.txt" batchsize: 3 unroll_len: 4 }'
    )
    embeds, last, link = "embedding" in form, form == "last step", "unroll_conn_type: kUnrollOneToAll"
    names = [kind + gate for kind in "WUb"[: 3 - embeds] for gate in "zrc"]
    once = "unroll_len: 1 unroll_conn_type: kUnrollFirstToLast"
    layers = [
        layer("data", "kCharRNN", more=source),
        layer(
            "x",
            "kEmbedding",
            "data",
            more=link + " embedding_conf { vocab_size: 5 feature_dim: 2 }" + param("E"),
        )
        if embeds
        else layer("x", "kOneHot", "data", more=link + " onehot_conf { vocab_size: 5 }"),
        layer("label", "kRNNLabel", "data", more=link),
        layer("gru", "kGRU", "x", more="gru_conf { dim_hidden: 6 }" + "".join(map(param, names))),
        dense("ip", "gru", 5, once * last),
        layer(
            "loss", "kSoftmaxLoss", "ip", "label", more=f"{once} unroll_conn_type: kUnrollFirstToLast" * last
        ),
    ]
    updater = """updater { type: kRMSProp rmsprop_conf { rho: 0.9 } delta: 0.01
        learning_rate { type: kStep base_lr: 0.1 step_conf { gamma: 0.5 change_freq: 2 } } }"""
    training = Training(conf(layers, updater=updater, alg="alg: kBPTT", net="unroll_len: 4", steps=5))
    w, history, losses = leaves(training.weights), dict.fromkeys(training.weights, 0), []
    for step in range(5):
        window = torch.tensor(np.array([text[row * 33 + 4 * step :][:5] for row in range(3)]))
        h, loss = torch.zeros(3, 6, dtype=torch.float64), 0
        for t in range(4):
            x = w["E"][window[:, t]] if embeds else F.one_hot(window[:, t], 5).double()
            z, r = (torch.sigmoid(x @ w["W" + k].T + h @ w["U" + k].T + w.get("b" + k, 0)) for k in "zr")
            h = z * h + (1 - z) * torch.tanh(x @ w["Wc"].T + r * (h @ w["Uc"].T) + w.get("bc", 0))
            loss = loss * (not last) + F.cross_entropy(h @ w["ip_w"].T + w["ip_b"], window[:, t + 1])
        losses.append(loss.item())
        for name, g in gradients(loss, w).items():
            history[name] = 0.9 * history[name] + 0.1 * g * g
            w[name].data -= 0.1 * 0.5 ** (step // 2) * g / (history[name] + 0.01).sqrt()
    assert training.run() == pytest.approx(losses, rel=1e-5)
    assert_close(training.weights, plain(w), 2e-6)


@pytest.mark.parametrize("gaussian", [False, True])
def test_contrastive_divergence(gaussian):
    pixels, _ = random_records("train.bin", 9, (6,))
    shared = f'rbm_conf {{ hdim: 4 gaussian: {gaussian} }} param {{ name: "W_" share_from: "W" }}'
    layers = [
        records("batchsize: 5 shape: 6 std_value: 255"),
        dense("below", "data", 5),
        layer("squash", "kSigmoid", "below"),
        layer("vis", "kRBMVis", "squash", "hid", more="rbm_conf { hdim: 4 }" + param("W") + param("a")),
        layer("hid", "kRBMHid", "vis", more=shared + param("b", "wd_scale: 0")),
    ]
    updater = (
        "updater { type: kSGD momentum: 0.8 weight_decay: 0.02 learning_rate { type: kFixed base_lr: 0.3 } }"
    )
    training = Training(conf(layers, updater=updater, alg="alg: kCD cd_conf { cd_k: 2 }"))
    w = {name: value.astype(np.float64) for name, value in training.weights.items()}
    history, errors = dict.fromkeys("Wab", 0), []

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def hidden(v):
        return v @ w["W"].T + w["b"] if gaussian else sigmoid(v @ w["W"].T + w["b"])

    for step in range(4):
        v0 = sigmoid(pixels[np.arange(5 * step, 5 * step + 5) % 9] / 255 @ w["below_w"].T + w["below_b"])
        h0 = h = hidden(v0)
        noise = seeds.uniform(seeds.derive_key(0, "vis", step), 0, 5, 8 * (1 + gaussian)).reshape(5, 2, -1, 4)
        for k in range(2):
            u = noise[:, k].astype(np.float64)
            s = h + np.sqrt(-2 * np.log(u[:, 0])) * np.cos(2 * np.pi * u[:, 1]) if gaussian else u[:, 0] < h
            v = sigmoid(s @ w["W"] + w["a"])
            h = hidden(v)
            errors += [((v0 - v) ** 2).sum() / 5] * (k == 0)
        found = {"W": (h.T @ v - h0.T @ v0) / 5 / 2, "a": (v - v0).mean(0), "b": (h - h0).mean(0)}
        for name, g in found.items():
            history[name] = 0.8 * history[name] - 0.3 * (g + 0.02 * (name != "b") * w[name])
            w[name] += history[name]
    assert training.run() == pytest.approx(errors, rel=1e-5)
    assert_close(training.weights, w, 2e-6)


def test_batch_norm_tests_with_the_last_batchs_statistics():
    pixels, _ = random_records("train.bin", 8, (2, 3, 3))
    four = "".join(param(name, init=f"type: kConstant value: {int(name == 's')}") for name in "sbmv")
    layers = [
        records("batchsize: 4 shape: 2 shape: 3 shape: 3"),
        layer("bm", "kCudnnBM", "data", more=four),
        layer("loss", "kSoftmaxLoss", "bm", "data"),
    ]
    training = Training(conf(layers, steps=2))
    training.run()
    last = pixels[4:].astype(np.float64).transpose(1, 0, 2, 3).reshape(2, -1)
    np.testing.assert_allclose(training.weights["m"], last.mean(axis=1), rtol=1e-5)
    np.testing.assert_allclose(training.weights["v"], last.var(axis=1, ddof=1), rtol=1e-5)


def test_preprocessing_tests_on_the_top_left_and_other_readers_get_the_whole():
    pixels, labels = random_records("train.bin", 8, (1, 4, 4))
    crop = "rgbimage_conf { cropsize: 3 mirror: true scale: 0.5 }"
    layers = [
        records("batchsize: 4 shape: 1 shape: 4 shape: 4 mean_value: 10"),
        layer("image", "kImagePreprocess", "data", more=crop),
        dense("ip", "image", 16),
        layer("loss", "kSoftmaxLoss", "ip", "data"),
        layer("error", "kEuclideanLoss", "ip", "data"),
    ]
    training = Training(conf(layers, "test_steps: 2 test_freq: 1"))
    form, found = training.sets["train"].forms["data"], training.samples("test", range(8))
    assert (form.crop, form.corner, form.mirror) == ((3, 3), "random", True)
    np.testing.assert_array_equal(found["data"], (pixels[..., :3, :3] - 10.0) / 2)
    np.testing.assert_array_equal(found["input2"], pixels - 10.0)
    np.testing.assert_array_equal(found["label"].ravel(), labels)
    assert training.test(8).keys() >= {"loss", "accuracy", "error"}
