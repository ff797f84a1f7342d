"""The package runs its main job outside the checkout, installed from a wheel and from a git URL.

It also works with the oldest release of each dependency that pyproject.toml allows.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.harness import Process


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git and a checkout")
    copy = tmp_path_factory.mktemp("repository")
    listed = subprocess.check_output(
        ["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in filter(None, listed.split("\0")):
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "test"]):
        subprocess.run([*git, *words], cwd=copy, check=True)
    return copy


def install(target, folder):
    """Into a new environment. Returns its ps-launch, and its site-packages."""
    venv.create(folder)
    (site,) = folder.glob("lib/python*/site-packages")
    # The dependencies come from this environment, but not its .pth files, which lead to the checkout.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ["-q", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    subprocess.run([folder / "bin/python", "-m", "pip", "install", *options, target], check=True, cwd=folder)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"pscluster", "dependencies.pth"}
    return folder / "bin/ps-launch", site


def contents(site):
    files = filter(Path.is_file, (site / "pscluster").rglob("*"))
    return {path.relative_to(site): path.read_bytes() for path in files}


def folder_with_namesakes(folder):
    folder.mkdir()
    for name in ("common", "worker", "numpy"):
        (folder / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
    return folder


def test_an_installed_copy_is_whole_and_checks_digits(tmp_path, repository, started):
    program, site = install(f"git+file://{repository}", tmp_path / "from-git")
    files = [
        Path(folder, name)
        for folder, _, names in os.walk(repository / "pscluster", followlinks=True)
        for name in names
    ]
    needed = {path.relative_to(repository) for path in files}
    missing = {path.as_posix() for path in needed - contents(site).keys()}
    assert {
        path for path in missing if not re.match("pscluster/deploy/(Dockerfile|kubernetes|slurm)", path)
    } == set()
    work = folder_with_namesakes(tmp_path / "work")
    started.append(Process([program, "digits", "--dry-run"], work, env={"PYTHONPATH": ""}))
    assert "worker-1" in started[0].wait().output


@pytest.mark.slow
def test_digits_trains_outside_the_checkout(tmp_path, repository, started):
    # By way of an sdist, as a release is made.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", repository]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    _, from_wheel = install(wheel, tmp_path / "from-wheel")
    program, site = install(f"git+file://{repository}", tmp_path / "from-git")
    assert contents(site) == contents(from_wheel)
    assert (site / "pscluster/worker/engine/cuda/kernels/common.cuh").is_file()
    work = folder_with_namesakes(tmp_path / "work")
    started.append(Process([program, "digits"], work, env={"PYTHONPATH": ""}))
    started[0].wait()
    (result,) = Path(work, "runs").glob("digits-*/result.json")
    assert json.loads(result.read_text())["metrics"]["test_accuracy"] >= 0.96
    assert list(site.glob("pscluster/common/optim/__pycache__/*.nbi")), "another copy of the package ran"


PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Between them, these use every dependency. The tests across hosts would add nothing to tests/common/registry.
WITH_FLOORS = [
    *(
        "tests/common/spec",
        "tests/worker/data",
        "tests/common/registry",
        "tests/psserver/monitor",
        "tests/formats",
    ),
    *(
        "tests/worker/compat/caffe/test_data.py",
        "tests/worker/compat/caffe/test_weights.py",
        "tests/deploy/placement/test_gpus.py",
    ),
    *(
        "tests/deploy/launch/test_exactness.py",
        "tests/worker/torch/test_alone.py",
        "tests/worker/torch/test_scripts.py",
    ),
]


def test_every_dependency_has_a_floor():
    assert [need for need in PROJECT["dependencies"] if ">=" not in need] == []


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_oldest_dependencies_that_we_allow_work(tmp_path, repository, started):
    """What they depend on in turn is as new as pip can make it, which is what a user would get."""
    needs = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["torch"]]
    floors = [need.replace(">=", "==") for need in needs]
    tools = ["hypothesis", "playwright", "pyte", "pytest", "pytest-timeout", "tensorboard"]
    venv.create(tmp_path / "floors", with_pip=True)
    programs = tmp_path / "floors/bin"
    install = [programs / "pip", "install", "--quiet", "--no-compile", "--editable", repository]
    subprocess.run([*install, *floors, *tools], check=True)

    def output(*words, cwd=tmp_path, expected=0):
        started.append(Process([programs / words[0], *words[1:]], cwd, env={"PYTHONPATH": ""}))
        return started[-1].wait(expected, 3000).output

    for name in PROJECT["scripts"]:
        assert "Usage:" in output(name, "--help")
        assert "Traceback" not in output(name, "--no-such-option", expected=2)
    output("ps-launch", "digits", "--out", "run")
    assert json.loads((tmp_path / "run/result.json").read_text())["metrics"]["test_accuracy"] >= 0.96
    print(output("pytest", "--quiet", "--tb=short", *WITH_FLOORS, cwd=repository))
