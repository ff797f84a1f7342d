import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pscluster.common.errors import InputError
from pscluster.common.spec.bundled import bundled_jobs, local_path
from pscluster.common.spec.document import dump_yaml, parse_yaml
from pscluster.common.spec.job import JobSpec
from pscluster.common.spec.load import load_job
from tests.common.spec.conftest import JOB

SAVED = {
    "exponent": JOB.replace("0.001", "1e-3").replace("100", "1e2"),
    "bom": JOB.encode("utf-8-sig"),
    "utf-16": JOB.encode("utf-16"),
    "crlf": JOB.replace("\n", "\r\n"),
    "tabs before comments": JOB.replace("\n", "\n\t# note\n\t\n"),
    "tabs after colons": JOB.replace(": ", ":\t").replace("\n", "\t\n"),
    "empty sections": f"---\n{JOB}cluster:\nsync: {{}}\n---\n",
    "off": f"{JOB}  schedule: off\nsync: {{codec: no}}\n",
    "leading zero": JOB.replace("32", "032"),
    "merge": JOB.replace("  steps: 100\n", "  <<: {steps: 100, batch: 1}\n"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_yaml_as_people_save_it(load, text):
    assert load(text).spec == load(JOB).spec


def test_no_is_a_word_or_a_boolean_as_the_key_needs(load):
    spec = load(JOB.replace("label: y", "label: no\n    header: no")).spec
    assert (spec.data.train.label, spec.data.train.header) == ("no", False)


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(25))
BAD = [
    (JOB.replace("batch", "bacth"), "job.yaml:12: train.bacth: unknown key; did you mean 'batch'?"),
    (JOB.replace("32", "true"), "job.yaml:12: train.batch: expected a whole number, not true"),
    (JOB.replace("0.001", "0,001"), "decimal point"),
    (JOB.replace("label: y", "format: text"), "job.yaml:7: data.train.window: this key is required"),
    (JOB + "train: {}\n", "job.yaml:15: train is given twice, first on line 10"),
    (JOB + "cluster: {workers:2}\n", "a colon and then a space"),
    (JOB + "cluster: {workers: 2\n", "begins on line 15"),
    (JOB + "---\nname: x\n", "job.yaml:15: a second document"),
    (JOB + "name: !!python/name:os.getcwd\n", "job.yaml:15: remove the tag"),
    (JOB + "name: \x07\n", "job.yaml:15: remove the control character U+0007"),
    (JOB + 'name: "\\UFFFFFFFF"\n', "backslash"),
    ("a:\n  b:\n\tc: 1\n", "job.yaml:3: not valid YAML: found character '\\t'"),
    (JOB.replace("  ", "\t"), "indent with spaces, not tabs"),
    ("", "job.yaml is empty"),
    ("- 1\n", "job.yaml is not a job"),
    (b"\x00\x00\x08\x03\x00", "job.yaml is not a text file"),
    (JOB.encode("utf-16-be"), "UTF-16 without a byte-order mark do; save it again as UTF-8"),
    (f"{JOB}name: Größe\n".encode("cp1252"), "job.yaml is not valid UTF-8 text in line 15; save it again"),
    ("a: &a [*a]", "needs a complete &a"),
    ("a: " + "[" * 100, "nested more than 32 levels"),
    (BOMB, "more than 200,000 values"),
    ("#" * (2**20 + 1), "larger than 1 MiB"),
]


@pytest.mark.parametrize(("text", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_file_is_refused(refusal, text, message):
    assert message in refusal(text)


def test_overrides(load):
    sets = ["cluster.gpus=[0,2]", "model.layers.0.units=9", "model.layers.fc1.bias=false", "train.epochs=3"]
    spec = load(JOB, *sets, "name=run #2: b", "train.batch=null", "optimizer.lr=1", "optimizer.lr=2e-1").spec
    assert spec.cluster.gpus == [0, 2]
    assert spec.model.layers == [{"type": "dense", "name": "fc1", "units": 9, "bias": False}]
    assert (spec.train.steps, spec.train.epochs, spec.train.batch) == (None, 3, 64)
    assert (spec.name, spec.slug, spec.optimizer.lr) == ("run #2: b", "run-2-b", 0.2)


def test_an_override_changes_one_use_of_an_alias(load):
    text = JOB.replace("    - type: dense", "    - &a {type: relu}\n    - *a\n    - type: dense")
    assert load(text, "model.layers.0.type=tanh").spec.model.layers[:2] == [
        {"type": "tanh"},
        {"type": "relu"},
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train.batch=many", "train.batch: expected a whole number"),
        ("clustr.workers=2", "clustr: unknown key; did you mean 'cluster'?"),
        ("train.bacth=null", "train.bacth: unknown key"),
        ("model.layers.5.units=1", "model.layers has no item 5"),
        ("train.batch.size=1", "train.batch is a single value"),
        ("cluster.gpus=[0,", "not valid YAML"),
        ("train.batch", "write it as KEY=VALUE"),
        ("train.batch=", "the value is empty"),
    ],
)
def test_a_bad_override_is_named(refusal, text, message):
    assert refusal(JOB, text).startswith(f"--set {text}: {message}")


def test_paths_follow_where_they_were_written(load, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    spec = load(JOB.replace("model:", "model:\n  weights: ~/w.safetensors"), "data.test.path=test.csv").spec
    assert spec.data.train.path == str(tmp_path / "people.csv")
    assert spec.data.test.path == str(tmp_path / "here/test.csv")
    assert spec.model.weights == str(tmp_path / "home/w.safetensors")


def test_later_errors_are_located_once(load):
    job = load(JOB)
    with pytest.raises(InputError) as caught, job.located(), job.located():
        raise InputError("too many", key=("model", "layers", 0, "units"))
    assert str(caught.value) == f"{job.path}:5: model.layers.0.units: too many"


@pytest.mark.parametrize("name", bundled_jobs())
def test_a_job_survives_json_and_its_own_dump(name, tmp_path):
    job = load_job(name, ["optimizer.clip_norm=1e-6"])
    (tmp_path / "job.yaml").write_text(job.dump())
    assert load_job(str(tmp_path)).spec == job.spec
    assert JobSpec.model_validate_json(job.spec.model_dump_json()) == job.spec


def test_bundled_data_has_no_absolute_path():
    path = load_job("digits").spec.data.train.path
    assert path == "pscluster:data/digits.csv.gz"
    assert local_path(path).is_file()


def test_an_unknown_job_lists_the_bundled_ones():
    with pytest.raises(InputError, match=r"did you mean 'digits'.*lenet"):
        load_job("digts")


_TEXT = st.text(max_size=8) | st.sampled_from(
    ["1e3", "no", "null", "\t", "a\tb", "010", "True", "it's", "\xa0"]
)
_SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-1e300, 1e300) | _TEXT


@given(st.dictionaries(st.sampled_from("abc"), _SCALARS | st.lists(_SCALARS, max_size=3)))
def test_dumped_yaml_reads_back(value):
    assert parse_yaml(dump_yaml(value)).value == value


@pytest.mark.parametrize(
    "module", ["common.spec.load", "worker.data.dataset", "psserver.coordinator.process"]
)
def test_reading_jobs_and_data_and_coordinating_import_nothing_slow(module):
    code = f"import sys, pscluster.{module}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout.split()
    assert not {"numba", "torch"} & set(loaded)
    assert "urllib.request" not in loaded or module.startswith("psserver")
