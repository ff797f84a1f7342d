"""The package runs its main job outside the checkout, installed from a wheel and from a git URL."""

import json
import shutil
import subprocess
import sys
import sysconfig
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


def test_digits_trains_outside_the_checkout(tmp_path, repository, started):
    # By way of an sdist, as a release is made.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", repository]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    _, from_wheel = install(wheel, tmp_path / "from-wheel")
    program, site = install(f"git+file://{repository}", tmp_path / "from-git")
    assert contents(site) == contents(from_wheel)
    assert (site / "pscluster/worker/engine/cuda/kernels/common.cuh").is_file()
    work = tmp_path / "work"
    work.mkdir()
    for name in ("common", "worker", "numpy"):
        (work / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
    started.append(Process([program, "digits"], work, env={"PYTHONPATH": ""}))
    started[0].wait()
    (result,) = Path(work, "runs").glob("digits-*/result.json")
    assert json.loads(result.read_text())["metrics"]["test_accuracy"] >= 0.96
    assert list(site.glob("pscluster/common/__pycache__/*.nbi")), "another copy of the package ran"
