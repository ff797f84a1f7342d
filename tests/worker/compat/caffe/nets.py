"""Small deploy nets that have every kind of layer between them."""

import numpy as np

from tests.worker.compat.caffe.rig import conv, dense, inputs, layer

IMAGE = inputs(data=(2, 4, 9, 11))


def pool(name, inner):
    return layer(name, "Pooling", "data", f"pooling_param {{ {inner} }}")


NETS = {
    "convolutions": IMAGE
    + conv("plain", "data", 6, "kernel_size: 3 pad: 1 stride: 2 group: 2")
    + conv(
        "oblong",
        "data",
        3,
        "kernel_h: 1 kernel_w: 4 pad_h: 0 pad_w: 2 stride_h: 2 stride_w: 1 bias_term: false",
    )
    + conv("listed", "data", 3, "kernel_size: [3, 2] dilation: 2")
    + conv("up", "data", 6, "kernel_size: 4 stride: 2 pad: 1 group: 2", "Deconvolution"),
    "pools": IMAGE
    + pool("ceil", "kernel_size: 2 stride: 2")
    + pool("padded", "kernel_size: 3 stride: 2 pad: 1")
    + pool("overhang", "pool: AVE kernel_size: 4 stride: 3 pad: 1")
    + pool("clipped", "pool: AVE kernel_size: 2 stride: 2 pad: 1")
    + pool("dense", "pool: AVE kernel_h: 2 kernel_w: 3")
    + pool("floor", "kernel_size: 2 stride: 2 ceil_mode: false")
    + pool("whole", "pool: AVE global_pooling: true"),
    "activations": IMAGE
    + layer("leaky", "ReLU", "data", "relu_param { negative_slope: 0.2 }")
    + "".join(
        layer(kind.lower(), kind, "data") for kind in ("Sigmoid", "TanH", "AbsVal", "ELU", "PReLU", "Softmax")
    )
    + layer("one_slope", "PReLU", "data", "prelu_param { channel_shared: true }")
    + layer("power", "Power", "data", "power_param { power: 2 scale: 0.5 shift: -1 }")
    + layer("across", "LRN", "data", "lrn_param { local_size: 3 alpha: 0.7 beta: 0.6 }")
    + layer("within", "LRN", "data", "lrn_param { local_size: 3 alpha: 0.7 norm_region: WITHIN_CHANNEL }")
    + layer("columns", "Softmax", "data", "softmax_param { axis: 3 }"),
    "residual": IMAGE
    + conv("res/conv", "data", 4, "kernel_size: 3 pad: 1 bias_term: false")
    + layer("bn", "BatchNorm", "res/conv", "batch_norm_param { use_global_stats: true }", "res/conv")
    + layer("scale", "Scale", "res/conv", "scale_param { bias_term: true }", "res/conv")
    + layer("relu", "ReLU", "res/conv", tops="res/conv")
    + layer("drop", "Dropout", "res/conv", tops="res/conv")
    + layer("sum", "Eltwise", "data res/conv", "eltwise_param { coeff: 1 coeff: -0.5 }")
    + layer("product", "Eltwise", "data sum", "eltwise_param { operation: PROD }")
    + layer("largest", "Eltwise", "data sum product", "eltwise_param { operation: MAX }")
    + layer("joined", "Concat", "largest sum data")
    + layer("mean", "Pooling", "joined", "pooling_param { pool: AVE global_pooling: true }")
    + dense("gate", "mean", 12)
    + layer("excited", "Scale", "joined gate", "scale_param { axis: 0 }"),
    "shapes": IMAGE
    + layer("split", "Split", "data", tops="left right")
    + layer("cut", "Slice", "left", "slice_param { axis: 3 slice_point: 2 slice_point: 7 }", "a b c")
    + layer("swapped", "Concat", "c a b", "concat_param { axis: -1 }")
    + layer("halves", "Slice", "right", tops="first second")
    + layer("flat", "Flatten", "first", "flatten_param { axis: 2 }")
    + dense("steps", "flat", 5, inner="axis: 2")
    + layer("folded", "Reshape", "second", "reshape_param { shape { dim: 0 dim: -1 dim: 3 dim: 11 } }")
    + layer("folded_out", "TanH", "folded")
    + conv("large", "data", 2, "kernel_size: 1 pad: 3")
    + layer("crop", "Crop", "large data", "crop_param { axis: 2 offset: 1 offset: 4 }"),
    "v1": 'input: "image" input_dim: 2 input_dim: 3 input_dim: 6 input_dim: 6\n'
    'layers { name: "c" type: CONVOLUTION bottom: "image" top: "c" blobs_lr: 1 blobs_lr: 2 weight_decay: 1\n'
    "  weight_decay: 0 convolution_param { num_output: 4 kernel_size: 3 } }\n"
    'layers { name: "r" type: RELU bottom: "c" top: "c" }\n'
    'layers { name: "f" type: INNER_PRODUCT bottom: "c" top: "f" inner_product_param { num_output: 3 } }\n'
    'layers { name: "prob" type: SOFTMAX bottom: "f" top: "prob" }',
}


def lively_values(graph, random):
    """Weights that keep the activations of a deep net near 1."""
    return {
        t.name: random.uniform(0.5, 2, t.shape).astype(np.float32)
        if t.name.endswith(("var_sum", "sum_weight"))
        else random.standard_normal(t.shape, np.float32) * np.float32(np.sqrt(1.5 * t.shape[0] / t.size))
        for t in graph.tensors
    }
