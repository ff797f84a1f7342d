"""One pass of a convolution as a cuDNN graph, with its candidate plans listed but not built."""

from typing import Any, NamedTuple

from pscluster.worker.engine.base.operations import ConvResult
from pscluster.worker.engine.base.shapes import Shape, Window2d
from pscluster.worker.engine.cuda.lanes import CudaLane
from pscluster.worker.engine.cuda.libraries import import_cudnn

X, FILTERS, Y, BIAS = 1, 2, 3, 4
"""The numbers by which cuDNN knows the arrays."""

_ROUNDS_INPUTS = ("TENSOR_CORE", "DOWN_CONVERT_INPUTS")
_BARRED = (
    "REDUCED_PRECISION_REDUCTION",
    "NONDETERMINISTIC",
    # These transforms lose a digit or two.
    "FFT",
    "WINOGRAD",
    "WINOGRAD_TILE_4x4",
    "WINOGRAD_TILE_6x6",
    "WINOGRAD_TILE_13x13",
)


class Problem(NamedTuple):
    result: ConvResult
    window: Window2d
    shapes: tuple[Shape, ...]
    """The shapes of x, the filters and y."""
    itemsize: int
    tf32: bool
    workspace_bytes: int
    bias: bool = False
    relu: bool = False

    @property
    def groups(self) -> int:
        return self.shapes[0][3] // self.shapes[1][3]

    @property
    def is_matrix_product(self) -> bool:
        return self.window == Window2d(1, 1) and self.groups == 1


def describe(lane: CudaLane, problem: Problem, parts: int, fused: bool) -> Any:
    """Returns the graph of one of `parts` runs of groups, which reads and writes its channels where they lie.

    Raises what cuDNN raises if it has no plan for that.
    """
    cudnn, window = import_cudnn(), problem.window
    float32 = cudnn.data_type.FLOAT
    stored = float32 if problem.itemsize == 4 else cudnn.data_type.BFLOAT16
    graph = cudnn.pygraph(
        handle=lane.cudnn_handle,
        io_data_type=stored,
        intermediate_data_type=float32,
        compute_data_type=float32,
    )
    x, (count, *each), y = problem.shapes
    places = {
        "x": (X, _layout(x, parts)),
        "filters": (FILTERS, _layout((count // parts, *each), 1)),
        "y": (Y, _layout(y, parts)),
    }
    given = {
        name: graph.tensor(*layout, data_type=stored, name=name, uid=uid)
        for name, (uid, layout) in places.items()
        if name != problem.result
    }
    stride, padding, dilation = list(window[2:4]), list(window[4:6]), list(window[6:])
    geometry = {"stride": stride, "pre_padding": padding, "post_padding": padding, "dilation": dilation}
    if problem.result == "y":
        output = graph.conv_fprop(image=given["x"], weight=given["filters"], **geometry)
    elif problem.result == "x":
        output = graph.conv_dgrad(loss=given["y"], filter=given["filters"], **geometry)
    else:
        output = graph.conv_wgrad(image=given["x"], loss=given["y"], **geometry)
    if fused and problem.bias:
        bias = graph.tensor(*_layout((1, 1, 1, count // parts), 1), data_type=float32, name="bias", uid=BIAS)
        output = graph.bias(input=output, bias=bias)
    if fused and problem.relu:
        output = graph.relu(input=output)
    uid, (sizes, strides) = places[problem.result]
    output.set_output(True).set_dim(sizes).set_stride(strides).set_uid(uid)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    barred = _BARRED if problem.tf32 else (*_BARRED, *_ROUNDS_INPUTS)
    graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in barred])
    graph.deselect_workspace_greater_than(problem.workspace_bytes)
    return graph


def _layout(shape: Shape, parts: int) -> tuple[list[int], list[int]]:
    """Returns sizes and strides in N, C, H, W order, which cuDNN wants whatever the order in memory."""
    n, height, width, channels = shape
    return [n, channels // parts, height, width], [height * width * channels, 1, width * channels, channels]
