"""What to tell the user about a layer type that has no translation."""

from pscluster.common.spec.validate import nearest
from pscluster.worker.compat.caffe.builder import TYPES

_DEPTHWISE = 'use "Convolution", with both `group` and `num_output` set to the number of channels'
_READER = "put a Data, ImageData or HDF5Data layer in its place, or for `ps-model` an Input"
_CURES = {
    "ConvolutionDepthwise": _DEPTHWISE,
    "DepthwiseConvolution": _DEPTHWISE,
    "BN": "use a BatchNorm and then a Scale with `bias_term: true`; weights saved for BN do not fit them",
    "Axpy": "use a Scale with two bottoms and `axis: 0`, and then an Eltwise",
    "ReLU6": 'use "Clip" with `clip_param { min: 0 max: 6 }`',
    "HDF5Output": "remove it, and write a blob's values with `ps-model predict --layer`",
}


def cure_for(kind: str, *, has_bottoms: bool) -> str:
    if kind in _CURES:
        return _CURES[kind]
    close = nearest(kind, TYPES)
    if close and abs(len(close) - len(kind)) < 3 and close[0] == kind[0].upper():
        return f"did you mean {close!r}?"
    if not has_bottoms:
        return _READER
    if kind == "Python":
        return "convert the job without it, and add it as a plugin, as docs/layers.md shows"
    return "docs/caffe.md lists those that are"
