import pytest

from pscluster.common.spec.job import TrainSpec
from tests.common.spec.conftest import JOB

ARRAYS = "data.train={inputs: x.npy, labels: y.npy}"


def test_the_length_of_a_job():
    assert TrainSpec().total_steps(101) == 1000
    assert TrainSpec(steps=0).total_steps(101) == 0
    assert TrainSpec(epochs=3, batch=25).total_steps(101) == 15


@pytest.mark.parametrize(
    ("every", "steps", "interval"),
    [
        (None, 10000, 1000),
        (None, 300, 100),
        (None, 7, 7),
        (None, 0, 1),
        (0, 500, 500),
        (0, 0, 1),
        (30, 500, 30),
    ],
)
def test_the_interval_between_tests(every, steps, interval):
    assert TrainSpec(test_every=every).test_interval(steps) == interval


@pytest.mark.parametrize(
    ("name", "slug"), [("../../etc", "etc"), ("Café 2", "Cafe-2"), ("..", "job"), ("数", "job")]
)
def test_a_slug_is_one_harmless_folder_name(load, name, slug):
    assert load(JOB, f"name={name}").spec.slug == slug


def test_the_test_set_is_prepared_like_the_training_set(load):
    sets = ["data.train.scale=0.5", "data.train.standardise=yes", "data.train.skip=2", "data.test.path=t.csv"]
    test = load(JOB, *sets).spec.data.test
    assert (test.label, test.scale, test.standardize, test.skip) == ("y", 0.5, True, None)


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        (["train.steps=1", "train.epochs=1"], "give `steps` or `epochs`, not both"),
        (["train.test_every=5"], "there is no test set"),
        (["optimizer.type=Adam", "optimizer.momentum=0.9"], "optimizer.momentum: adam has no momentum"),
        (["optimizer.type=adamm"], "did you mean 'adam'?"),
        (["optimizer.nesterov=true"], "needs a momentum"),
        (["optimizer.dampening=0.5"], "no effect without momentum"),
        (["optimizer.schedule=step"], "schedule.step_size: the step schedule needs this key"),
        (["optimizer.schedule=cosin"], "did you mean 'cosine'?"),
        (["optimizer.schedule=cosine", "optimizer.schedule.gamma=0.5"], "the cosine schedule has no gamma"),
        (["optimizer.schedule={type: exponential, gamma: 2}"], "must be at most 1"),
        (["optimizer.schedule={type: multistep, milestones: [9, 3]}"], "a later step"),
        (["optimizer.schedule={type: linear, min_lr: 1}"], "at most optimizer.lr"),
        (["data.train.labels=y.npy"], "data.train.labels: this key is for another format"),
        ([ARRAYS, "data.train.header=false"], "data.train.header: this key is for another format"),
        ([ARRAYS, "data.train.inputs=x.bin"], "does not tell its format"),
        (["data.train.path=http://127.0.0.1/a.csv"], "{url: ADDRESS, sha256: CHECKSUM}"),
        (["data.train.path={url: 'http://127.0.0.1/a.csv'}"], "needs one checksum"),
        (["data.train.path={url: 'http://127.0.0.1/a.csv', md5: abc}"], "32 hexadecimal digits"),
        (["data.train.path={url: 'http://127.0.0.1/a.csv', sha: abc}"], "path.sha: unknown key"),
        (["data.train.path={url: 'file:///a.csv', md5: abc}"], "expected an http"),
        (["data.train.columns=[a]", "data.train.ignore=b"], "not both"),
        (["data.train.delimiter=;;"], "expected one character"),
        (["data.train.encoding=rot13"], "unknown encoding"),
        (["data.test.path=t.csv", "data.holdout=0.1"], "not both"),
        (["data.test.path=t.csv", "data.test.standardize=true"], "set this in data.train only"),
        (["data.folder=."], "the job has none"),
    ],
)
def test_no_option_is_ignored(refusal, sets, message):
    assert message in refusal(JOB, *sets)
