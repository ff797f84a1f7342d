"""Against Caffe's own program, where PSCLUSTER_TEST_CAFFE names one."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from pscluster.worker.compat.open import open_job, open_model
from pscluster.worker.engine.graph.caffe_weights import match_caffemodel, write_caffemodel
from tests.harness import assert_close
from tests.worker.compat.caffe.rig import Trained, conv, dense, hdf5, layer, write

PROGRAM = os.environ.get("PSCLUSTER_TEST_CAFFE")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PROGRAM, reason="set PSCLUSTER_TEST_CAFFE")]

BASE = (
    'net: "net.prototxt" base_lr: 0.02 max_iter: 4 weight_decay: 0.01 solver_mode: CPU snapshot_prefix: "out"'
)
SOLVERS = [
    'momentum: 0.9 lr_policy: "poly" power: 0.5',
    'type: "Nesterov" momentum: 0.9 lr_policy: "step" stepsize: 2 gamma: 0.5 iter_size: 2 clip_gradients: .5',
    'lr_policy: "multistep" stepvalue: [2, 1] gamma: 0.5',
    'solver_type: ADAGRAD lr_policy: "exp" gamma: 0.9 regularization_type: "L1" delta: 1e-3',
    'type: "RMSProp" rms_decay: 0.9 lr_policy: "inv" gamma: 0.1 power: 0.75 delta: 1e-3',
    'type: "AdaDelta" momentum: 0.95 delta: 1e-3 lr_policy: "multistep" stepvalue: [1, 3] gamma: 0.5',
    'type: "Adam" momentum: 0.9 lr_policy: "sigmoid" gamma: -0.5 stepsize: 2 delta: 1e-3',
]
MIDDLES = [
    ("BatchNorm", ""),
    ("Scale", "scale_param { bias_term: true }"),
    ("PReLU", ""),
    ("ELU", "elu_param { alpha: 0.5 }"),
    ("Exp", "exp_param { base: 2 scale: 0.3 shift: 0.1 }"),
    ("Log", "log_param { base: 10 scale: 0.1 shift: 3 }"),
    ("BNLL", ""),
    ("MVN", ""),
    ("MVN", "mvn_param { across_channels: true normalize_variance: false }"),
    ("Reduction", "reduction_param { axis: 2 operation: ASUM coeff: 0.1 }"),
    ("LRN", "lrn_param { local_size: 3 k: 2 }"),
    ("LRN", "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }"),
    ("Pooling", "pooling_param { pool: AVE kernel_size: 4 stride: 3 pad: 1 }"),
    ("Pooling", "pooling_param { kernel_size: 3 stride: 2 }"),
]


def net(kind="TanH", block=""):
    """A batch is the whole set, so that Caffe's resumed run reads the same samples."""
    random = np.random.default_rng(0)
    return (
        hdf5(6, data=random.standard_normal((6, 2, 8, 8)), label=np.arange(6) % 3)
        + layer(
            "ones",
            "DummyData",
            "",
            "dummy_data_param { shape { dim: [6, 1, 8, 8] } data_filler { value: 1 } }",
        )
        + layer("above", "Threshold", "data", "threshold_param { threshold: 0.3 }")
        + layer("best", "ArgMax", "above", "argmax_param { axis: 1 }")
        + layer("all", "Concat", "data ones best")
        + conv("conv", "all", 4, "kernel_size: 3")
        + layer("middle", kind, "conv", block)
        + dense("ip", "middle", 3)
        + layer("soft", "SoftmaxWithLoss", "ip label")
        + layer("svm", "HingeLoss", "ip label", "loss_weight: 0.1")
        + layer("prob", "Softmax", "ip")
        + layer("chance", "MultinomialLogisticLoss", "prob label", "loss_weight: 0.2")
        + layer("l2", "Reduction", "ip", "reduction_param { operation: SUMSQ } loss_weight: 0.01")
    )


def caffe(graph, *words):
    """Returns the log and the last weights."""
    command = [PROGRAM, "train", "-solver", "solver.prototxt", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr[-2000:]
    (last,) = Path().glob("out_iter_4.caffemodel*")
    return done.stderr, {name: read() for name, read in match_caffemodel(str(last), graph).items()}


@pytest.mark.parametrize(
    ("solver", "middle"), [*((own, ()) for own in SOLVERS), *((SOLVERS[0], own) for own in MIDDLES)]
)
def test_four_steps_give_caffes_weights(solver, middle):
    ours = Trained(open_job(write(net(*middle), f"{BASE} {solver}")))
    write_caffemodel(Path("start.caffemodel"), ours.graph, ours.initial)
    log, theirs = caffe(ours.graph, "-weights", "start.caffemodel")
    assert_close(ours.weights, theirs)
    assert np.abs(theirs["ip.weight"] - ours.initial["ip.weight"]).max() > 1e-4
    size = int(re.findall(r"Memory required for data: (\d+)", log)[-1])
    assert open_model("net.prototxt").tops("train", None)[-1].total == size


@pytest.mark.parametrize(("form", "suffix"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_each_goes_on_from_the_others_snapshot(launch, form, suffix):
    job = write(
        net("BatchNorm").replace("kernel_size: 3", "kernel_size: 3 bias_term: false"),
        f"{BASE} {SOLVERS[-1]} snapshot: 2 snapshot_format: {form}",
    )
    graph, state = open_model(job).graph(), f"out_iter_2.solverstate{suffix}"
    ours = launch(job).wait()
    assert_close(caffe(graph, "-snapshot", ours.out / "snapshots" / state)[1], ours.weights)
    theirs = caffe(graph)[1]
    assert_close(launch(job, "--snapshot", state).wait().weights, theirs)
