"""Each of SINGA's layer types as layers of the engine. A kCudnn type is its twin on any device."""

from collections.abc import Callable
from typing import Any

from pscluster.worker.compat.singa.builder import UNKNOWN, LayerOutput, PhaseBuilder
from pscluster.worker.compat.singa.feeds import INPUT_TYPES, InputLayer
from pscluster.worker.proto.text import Block

Translator = Callable[[PhaseBuilder, Block], LayerOutput]
TRANSLATORS: dict[str, Translator] = {}

SCORES = ("kSoftmaxLoss", "kCudnnSoftmaxLoss", "kEuclideanLoss", "kAccuracy", "kRBMVis")
OUTPUTS = ("kArgSort", "kCSVOutput", "kRecordOutput", "kCharRNNOutput")
_OLD_INPUT = "belongs to the records of SINGA 0.1; make a kvfile with ps-data, and read it with kRecordInput"
REFUSED = {
    **dict.fromkeys(("kShardData", "kLMDBData", "kLabel", "kMnist", "kRGBImage", "kPrefetch"), _OLD_INPUT),
    "kSlice": "is not supported; batches are divided without it, so remove it",
    "kBM": "does nothing in SINGA; use kCudnnBM, which runs on any device here",
}
_NOT_UNROLLED = "cannot be unrolled; give it `unroll_len: 1`"


def _translates(*types: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(types, translator))
        return translator

    return register


@_translates(*INPUT_TYPES)
def _input(net: PhaseBuilder, layer: Block) -> LayerOutput:
    feed = InputLayer(layer)
    if not feed.is_text and net.steps(layer) > 1:
        return net.refuse(layer, _NOT_UNROLLED, "unroll_len")
    layer.ignore("unroll_len")
    return LayerOutput(image=len(feed.shape) > 1, feed=feed)


@_translates("kImagePreprocess")
def _preprocess(net: PhaseBuilder, layer: Block) -> LayerOutput:
    (x,) = net.given(layer)
    if x.feed is None or x.feed.preprocess or x.feed.is_text:
        return x if x is UNKNOWN else net.refuse(layer, "must read an input layer directly", "srclayers")
    return LayerOutput(image=True, feed=InputLayer(x.feed.layer, layer))


def _window(conf: Block) -> dict[str, Any]:
    def pair(field: str) -> int | list[int]:
        rows, columns = (getattr(conf, field if conf.has(field) else f"{field}_{axis}") for axis in "yx")
        return int(rows) if rows == columns else [rows, columns]

    return {"kernel": pair("kernel"), "stride": pair("stride"), "padding": pair("pad")}


def _weight_and_bias(net: PhaseBuilder, layer: Block, conf: Block) -> dict[str, Any]:
    """Returns the options for a weight and a bias.

    SINGA has a bias whatever `bias_term` says, unless the file leaves its param out.
    """
    if len(layer.param) == 1 and not conf.bias_term:
        return {"bias": False, "params": net.tensors(layer, 1, [1])}
    if conf.has("bias_term") and not conf.bias_term:
        net.draft.notice(
            conf.place("bias_term"), f"{layer.name} keeps its bias, as in SINGA, since it lists one"
        )
    return {"params": net.tensors(layer, 1, [2])}


def _one_image(net: PhaseBuilder, layer: Block) -> LayerOutput:
    (x,) = net.read(layer)
    return x if x.steps == 1 else net.refuse(layer, _NOT_UNROLLED, "unroll_len")


@_translates("kConvolution", "kCConvolution", "kCudnnConv")
def _convolution(net: PhaseBuilder, layer: Block) -> LayerOutput:
    conf = layer.convolution_conf
    conf.ignore("workspace_byte_limit")
    options = {"filters": net.draft.count(conf, "num_filters"), **_window(conf)}
    y = net.add(layer, "conv", _one_image(net, layer), **options, **_weight_and_bias(net, layer, conf))
    return y._replace(image=True)


@_translates("kPooling", "kCPooling", "kCudnnPool")
def _pooling(net: PhaseBuilder, layer: Block) -> LayerOutput:
    options = _window(layer.pooling_conf)
    if layer.type == "kPooling" and options["padding"]:
        net.refuse(layer, "cannot pad; use kCPooling or kCudnnPool")
    if layer.pooling_conf.pool == "AVG":
        options |= {"mode": "avg", "count_padding": layer.type != "kCudnnPool"}
    return net.add(layer, "pool", _one_image(net, layer), **options)._replace(image=True)


@_translates("kLRN", "kCudnnLRN")
def _lrn(net: PhaseBuilder, layer: Block) -> LayerOutput:
    conf = layer.lrn_conf
    if conf.local_size % 2 == 0:
        net.draft.refuse(conf.place("local_size"), f"`local_size` must be odd, not {conf.local_size}")
    options = {"size": conf.local_size, "alpha": conf.alpha, "beta": conf.beta, "k": conf.knorm}
    return net.add(layer, "lrn", _one_image(net, layer), **options)


@_translates("kCudnnBM")
def _batch_norm(net: PhaseBuilder, layer: Block) -> LayerOutput:
    params = net.tensors(layer, 0, [4])
    params[2:] = [net.params.settings(param, matrix=False, learned=False) for param in layer.param[2:]]
    return net.add(layer, "batch_norm", _one_image(net, layer), momentum=1, params=params)


@_translates("kInnerProduct")
def _inner_product(net: PhaseBuilder, layer: Block) -> LayerOutput:
    conf = layer.innerproduct_conf
    options: dict[str, Any] = {"units": net.draft.count(conf, "num_output")}
    if conf.transpose:
        options["transpose"] = True
    y = net.add(layer, "dense", *net.read(layer), **options, **_weight_and_bias(net, layer, conf))
    return y._replace(image=False)


@_translates("kReLU", "kSigmoid", "kSTanh", "kActivation", "kCudnnActivation")
def _activation(net: PhaseBuilder, layer: Block) -> LayerOutput:
    kind = (layer.activation_conf.type if layer.type.endswith("Activation") else layer.type[1:]).lower()
    if kind == "stanh":
        return net.add(layer, "tanh", *net.read(layer), inner=0.66666667, outer=1.7159047)
    return net.add(layer, kind, *net.read(layer))


@_translates("kDropout")
def _dropout(net: PhaseBuilder, layer: Block) -> LayerOutput:
    return net.add(layer, "dropout", *net.read(layer), rate=layer.dropout_conf.dropout_ratio)


@_translates("kSoftmax", "kCudnnSoftmax")
def _softmax(net: PhaseBuilder, layer: Block) -> LayerOutput:
    return net.add(layer, "softmax", net.flat(layer, *net.read(layer)))


@_translates("kSplit", "kBridgeSrc", "kBridgeDst", "kDummy")
def _connection(net: PhaseBuilder, layer: Block) -> LayerOutput:
    layer.ignore("split_conf", "dummy_conf")
    return net.read(layer)[0]


@_translates("kConcate")
def _concatenation(net: PhaseBuilder, layer: Block) -> LayerOutput:
    conf, parts = layer.concate_conf, net.read(layer, None)
    conf.ignore("num_concates")
    if conf.concate_dim < 1:
        return net.refuse(layer, "cannot join batches; give it a `concate_dim` of 1 or more")
    return net.add(layer, "concat", *parts, axis=conf.concate_dim + (parts[0].steps > 1))


def _characters(net: PhaseBuilder, layer: Block) -> LayerOutput | None:
    """Returns the text that the layer reads, if it reads one."""
    (x,) = net.given(layer)
    if not (x.feed and x.feed.is_text):
        return None
    layer.ignore("unroll_conn_type")
    steps, window = net.steps(layer), x.feed.conf.unroll_len
    if steps != window:
        why = f"has {steps} steps, and {layer.srclayers[0]} reads {window} characters at a time"
        net.refuse(layer, f"{why}; make each `unroll_len` the same", "unroll_len")
    return x._replace(steps=steps)


@_translates("kOneHot", "kEmbedding")
def _lookup(net: PhaseBuilder, layer: Block) -> LayerOutput:
    x = _characters(net, layer) or net.read(layer)[0]
    if layer.type == "kOneHot":
        y = net.add(layer, "one_hot", x, vocabulary=net.draft.count(layer.onehot_conf, "vocab_size"))
    else:
        conf = layer.embedding_conf
        options = {"vocabulary": net.draft.count(conf, "vocab_size"), "units": conf.feature_dim}
        y = net.add(layer, "embedding", x, **options, params=net.tensors(layer, 1, [1]))
    return net.aid(layer, "flatten", y) if y.steps == 1 else y


@_translates("kRNNLabel")
def _next_characters(net: PhaseBuilder, layer: Block) -> LayerOutput:
    text = _characters(net, layer)
    if text is None or text.feed is None:
        return (
            UNKNOWN if UNKNOWN in net.given(layer) else net.refuse(layer, "must read a kCharRNN", "srclayers")
        )
    return LayerOutput(net.feeds.labels(text.feed), text.steps, is_label=True)


@_translates("kGRU")
def _gru(net: PhaseBuilder, layer: Block) -> LayerOutput:
    conf, (x,) = layer.gru_conf, net.read(layer)
    conf.ignore("bias_term")
    options: dict[str, Any] = {"units": net.draft.count(conf, "dim_hidden"), "split": True}
    if x.steps == 1:
        x, options["last"] = net.aid(layer, "reshape", x, shape=[1, -1])._replace(image=False), True
    if len(layer.param) == 6:
        options["bias"] = False
    return net.add(layer, "gru", x, **options, params=net.tensors(layer, 6, [6, 9]))


def _scores_and_labels(net: PhaseBuilder, layer: Block) -> tuple[LayerOutput, LayerOutput]:
    scores, labels = net.given(layer, 2)
    if labels.feed and not labels.feed.is_text:
        labels = LayerOutput(net.feeds.labels(labels.feed), is_label=True)
    elif not labels.is_label and labels.name != UNKNOWN.name:
        labels = net.refuse(layer, "needs an input layer or a kRNNLabel as its second source", "srclayers")
    return net.flat(layer, net.link(layer, 0, scores)), net.link(layer, 1, labels)


def _weight(net: PhaseBuilder, weight: float) -> dict[str, Any]:
    """Returns a loss's `weight` option. Under contrastive divergence it is 0: only the RBM is trained."""
    if net.job.train_one_batch.alg == "kCD":
        weight = 0
    return {} if weight == 1 else {"weight": weight}


@_translates("kSoftmaxLoss", "kCudnnSoftmaxLoss")
def _softmax_loss(net: PhaseBuilder, layer: Block) -> LayerOutput:
    pair, options = _scores_and_labels(net, layer), _weight(net, 1)
    if pair[0].steps > 1:
        options["reduce"] = "sum"
    if layer.type == "kSoftmaxLoss" and layer.softmaxloss_conf.scale != 1:
        options["scale"] = layer.softmaxloss_conf.scale
    net.add(layer, "softmax_cross_entropy", *pair, **options)
    if layer.type == "kSoftmaxLoss":
        net.add(layer, "accuracy", *pair, called="accuracy", top_k=layer.softmaxloss_conf.topk)
    return UNKNOWN


@_translates("kAccuracy")
def _accuracy(net: PhaseBuilder, layer: Block) -> LayerOutput:
    net.add(layer, "accuracy", *_scores_and_labels(net, layer), top_k=layer.argsort_conf.topk)
    return UNKNOWN


@_translates("kEuclideanLoss")
def _euclidean_loss(net: PhaseBuilder, layer: Block) -> LayerOutput:
    """SINGA follows the gradient of half of what it reports, and gives none to the target."""
    prediction, target = net.read(layer, 2)
    target = target if target.feed else net.aid(layer, "stop_gradient", target)
    net.add(layer, "mse", prediction, target, reduce="sum", **_weight(net, 0.5))
    return UNKNOWN


def _rbm_tensors(net: PhaseBuilder, visible: Block, hidden: Block) -> list[dict[str, Any]] | None:
    """Returns the weight, the visible bias and the hidden bias."""
    for layer in (visible, hidden):
        layer.rbm_conf.ignore("bias_term")
    params = [*net.tensors(visible, 1, [2]), *net.tensors(hidden, 1, [2])[1:]]
    if len(visible.param) != 2 or len(hidden.param) != 2:
        return None
    if net.params.owner(visible.param[0]) is not net.params.owner(hidden.param[0]):
        net.refuse(hidden, f"must take its weight from {visible.name}; add `share_from`", "param")
    params[2].setdefault("name", f"{visible.name}.bias")
    return params


@_translates("kRBMVis")
def _visible(net: PhaseBuilder, layer: Block) -> LayerOutput:
    """Adds the whole RBM. Returns its input, which is what the hidden layer reads."""
    x, training = _one_image(net, layer), net.job.train_one_batch
    hidden = next((h for h in net.sources if h.type == "kRBMHid" and h.name in layer.srclayers), None)
    if hidden is None or hidden.srclayers != [layer.name]:
        return net.refuse(layer, "needs a kRBMHid among its `srclayers`, which reads only it", "srclayers")
    units = net.draft.count(layer.rbm_conf, "hdim")
    if net.draft.count(hidden.rbm_conf, "hdim") != units:
        net.draft.refuse(hidden.rbm_conf.place("hdim"), f"`hdim` must be that of {layer.name}, {units}")
    steps = net.draft.count(training.cd_conf, "cd_k", required=False)
    options = {"units": units, "steps": steps, "gaussian": hidden.rbm_conf.gaussian}
    net.add(layer, "rbm", x, **options, params=_rbm_tensors(net, layer, hidden))
    return x


@_translates("kRBMHid")
def _hidden(net: PhaseBuilder, layer: Block) -> LayerOutput:
    """Adds the hidden units' means, for a layer above or as the model's predictions."""
    visible = next((source for source in net.sources[layer] if source.type == "kRBMVis"), None)
    if visible is None or layer.name not in visible.srclayers:
        return net.refuse(layer, "must read a kRBMVis that reads it too", "srclayers")
    params, linear = _rbm_tensors(net, visible, layer), layer.rbm_conf.gaussian
    options = {"units": layer.rbm_conf.hdim, "params": params and params[::2]}
    y = (net.add if linear else net.aid)(layer, "dense", *net.given(layer), **options)._replace(image=False)
    return y if linear else net.add(layer, "sigmoid", y)
