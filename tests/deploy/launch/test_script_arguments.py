"""`ps-launch train.py -- ARGS` and `ps-launch -m pkg.train`."""

import json
import shutil

import pytest

from pscluster.common.spec.load import load_job
from pscluster.worker.script.modules import module_file
from tests.harness import Process, command

WORDS = ["--lr", "3e-4", "010", "true", "", "a b", '"$HOME"; \\', "--", "--help", "é\xa0😀\t\n", "~", "#x"]
TRAIN = """
import json, sys
import numpy as np
import pscluster
from . import sibling

print("got", json.dumps([__name__, __package__, sibling.VALUE, sys.argv[0] == __file__, sys.argv[1:]]))
w, client = np.zeros(4, np.float32), pscluster.Client()
client.register({"w": w}, samples=60, batch=6, steps=3)
while client.pull():
    client.push({"w": w})
"""


def write_package(folder):
    (folder / "pkg" / "deep").mkdir(parents=True)
    files = {"__init__.py": "", "deep/train.py": TRAIN, "deep/sibling.py": "VALUE = 7"}
    for name, text in files.items():
        (folder / "pkg" / name).write_text(text)


def line_for(words):
    return "got " + json.dumps(["__main__", "pkg.deep", 7, True, words])


def test_a_module_gets_its_arguments_as_text_and_resumes_from_any_folder(started, tmp_path, ps_launch):
    write_package(tmp_path)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    own = ["-m", "pkg.deep.train", "--out", "run", "--set", "cluster.gpus=none"]
    started.append(Process([*command("launch"), *own, "--", *WORDS], tmp_path))
    assert line_for(WORDS) in started[-1].wait().output
    stored = load_job(str(tmp_path / "run")).spec
    assert (stored.module, stored.script, stored.args) == ("pkg.deep.train", str(tmp_path), WORDS)

    assert "Add `-- --lr 3e-4 010" in ps_launch(*own, "--resume")
    assert "are now: none" in ps_launch(*own, "--resume", "--dry-run", "--set", "args=[]", status=0)
    assert "are now: -x;" in ps_launch("run", "--resume", "--dry-run", "--", "-x", status=0)
    started.append(Process([*command("launch"), "../run", "--resume", "--set", "train.steps=5"], elsewhere))
    assert line_for(WORDS) in started[-1].wait().output


def test_a_package_runs_its_main_and_nothing_is_imported_to_find_it(tmp_path):
    (tmp_path / "space" / "pkg").mkdir(parents=True)
    for name in ("__init__.py", "__main__.py"):
        (tmp_path / "space" / "pkg" / name).write_text("raise SystemExit")
    assert module_file("space.pkg", str(tmp_path)) == str(tmp_path / "space" / "pkg" / "__main__.py")
    assert module_file("json.tool", str(tmp_path)).endswith("json/tool.py")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.py --lr 3e-4", "after `--`, as in `train.py -- --lr ...`"),
        ("train.py --resum", "Did you mean --resume"),
        ("train.py small 3", "as in `train.py -- small 3`"),
        ("digits -- --lr 1", "has no script; drop them"),
        ("train.py --set args=x -- y", "both `--` and --set args=x"),
        ("train.py -- caf\udce9", "is not UTF-8"),
        ("--stop run -- x", "--stop takes only"),
        ("-m pkg.deep.trian", "there is no module pkg.deep.trian in"),
        ("-m absent", "-m absent: module: there is no module"),
        ("-m train.inner", "there is no module"),
        ("-m pkg", "no __main__.py"),
        ("-m train.py", "without .py"),
        ("-m pkg/deep", "with dots"),
        ("-m sys", "no Python source"),
        ("-m caf\udce9", "UTF-8"),
        ("--module=", "-m is empty"),
        ("-m broken", "broken.py:1: "),
        ("-m train small", "after `--`"),
        ("both.yaml", "both.yaml:1: script: "),
    ],
)
def test_bad_input_is_refused_with_its_cure(words, message, ps_launch, tmp_path):
    write_package(tmp_path)
    for name, text in {"train.py": "", "broken.py": "(", "both.yaml": "script: train.py\nmodule: x"}.items():
        (tmp_path / name).write_text(text)
    assert message in ps_launch(*words.split())
    assert not (tmp_path / "runs").exists()


def test_a_job_file_names_a_module_in_its_own_folder_or_another(ps_launch, tmp_path):
    write_package(tmp_path / "project")
    (job := tmp_path / "project" / "job.yaml").write_text("module: pkg.deep.train\nargs: [old]")
    assert "worker-0" in ps_launch(job, "--dry-run", "--", "new", status=0)
    shutil.move(job.parent / "pkg", job.parent / "src" / "pkg")
    assert "job.yaml:1: module: there is no module" in ps_launch(job)
    job.write_text("module: pkg.deep.train\nscript: src")
    assert "worker-0" in ps_launch(job, "--dry-run", status=0)
