"""Runs each framework's tests again, against the oldest release that its extra allows."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT, PATIENCE = Path(__file__).parents[4], 1500
COMPANIONS = {"transformers": ["trl<1.1", "peft", "datasets", "transformers[kernels]"]}
"""These are used beside a framework, so they must be of a release that fits it."""


def run(*words, **environment):
    argv = [sys.executable, *map(str, words)]
    done = subprocess.run(argv, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(PATIENCE)
@pytest.mark.parametrize("extra", ["transformers", "lightning", "accelerate"])
def test_the_oldest_release_passes(extra, tmp_path):
    import torch

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    oldest = dict(own.split(">=") for own in extras[extra] if ">=" in own)
    wanted = [f"{name}=={version}" for name, version in oldest.items()]
    wanted += [f"torch=={torch.__version__}", *COMPANIONS.get(extra, ())]
    # Only what differs from this environment is installed, in a folder that comes first on the path.
    report = json.loads(run("-m", "pip", "install", "--quiet", "--dry-run", "--report", "-", *wanted))
    changed = [f"{own['metadata']['name']}=={own['metadata']['version']}" for own in report["install"]]
    run(
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-compile",
        "--target",
        tmp_path / "site",
        *changed,
    )
    path = {"PYTHONPATH": str(tmp_path / "site")}
    found = run("-c", f"import {extra}; print({extra}.__version__)", **path)
    assert found.startswith(oldest[extra])

    tests = Path(__file__).with_name(f"test_{extra}.py")
    chosen = ["-m", "not gpu", "-k", "faults or refused or lone", "--basetemp", tmp_path / "inner"]
    plugins = ["-p", "no:cacheprovider", "-p", "pytest_timeout"]  # Others may be of a package that is hidden.
    output = run("-m", "pytest", "-qx", *plugins, tests, *chosen, **path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    print(changed, output)
    assert " passed" in output
