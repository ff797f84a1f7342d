"""Caffe's and SINGA's files over real ssh, on hosts that have only the data."""

import shutil

import numpy as np
import pytest

from pscluster.worker.data.formats.write import datum, numbered, singa_record, write_lmdb, write_mean
from tests.harness import assert_close
from tests.worker.compat.caffe import rig as caffe
from tests.worker.compat.singa import rig as singa

pytestmark = pytest.mark.slow
IMAGES = np.random.default_rng(0).integers(0, 256, (30, 1, 2, 3), np.uint8)


def caffe_job(folder):
    write_lmdb(folder / "set_lmdb", numbered(datum(x, n % 3) for n, x in enumerate(IMAGES)))
    write_mean(folder / "mean.binaryproto", IMAGES.mean(axis=0))
    blocks = 'data_param { source: "sets/set_lmdb" batch_size: 12 backend: LMDB }'
    blocks += ' transform_param { mean_file: "sets/mean.binaryproto" scale: 0.01 }'
    net = caffe.layer("in", "Data", "", blocks, "data label") + caffe.dense("ip", "data", 3)
    net += caffe.layer("loss", "SoftmaxWithLoss", "ip label")
    return caffe.write(net, f"{caffe.SOLVER} test_iter: 1 test_interval: 2 display: 1 momentum: 0.9")


def singa_job(folder):
    write_lmdb(folder / "set_lmdb", numbered(singa_record(x, n % 3) for n, x in enumerate(IMAGES)))
    data = singa.records("batchsize: 12 shape: 6 std_value: 255", path="sets/set_lmdb")
    cluster = 'cluster { nworkers_per_group: 2 workspace: "space" } disp_freq: 1'
    return singa.conf(singa.classifier(data.replace("kvfile", "lmdb")), cluster)


@pytest.mark.parametrize(
    ("write", "saved", "line"),
    [
        (caffe_job, "solver_iter_4.caffemodel", "Iteration 3, lr"),
        (singa_job, "step4-worker0", "Train @ step"),
    ],
)
def test_two_hosts_give_the_weights_of_a_local_run(
    network, launch_on, launch, tmp_path, monkeypatch, write, saved, line
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sets").mkdir()
    job = tmp_path / write(tmp_path / "sets")
    expected = launch(job).wait().weights
    job = shutil.move(job, network.private)
    if write is caffe_job:
        shutil.move("net.prototxt", network.private)

    run = launch_on(["host1", "host2"], job).wait()

    assert_close(run.weights, expected)
    assert (run.out / "snapshots" / saved).is_file() and line in run.output
    network.assert_clean()
