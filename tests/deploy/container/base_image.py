"""A stand-in for `debian:bookworm-slim` in which `apt-get` and `pip` work with no network.

It is Debian's minimal system, plus the packages and wheels that the Dockerfile installs.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.conftest import ROOT

NAME = "debian:bookworm-slim"
SETTINGS = ["ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels", "ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin"]
TOOLS = ("debootstrap", "dpkg-scanpackages", "apt-get", "tar")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pscluster-tests")


def _run(*argv, **options):
    done = subprocess.run(
        [str(word) for word in argv], capture_output=True, text=True, timeout=900, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _cached(name, ingredients, make):
    """`make(folder)` runs only if the ingredients are new. What an interrupted run left is never used."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(ingredients).encode()).hexdigest()[:12]}"
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        make(draft)
        draft.rename(folder)
    return folder


def _system(folder):
    _run("debootstrap", "--variant=minbase", "bookworm", folder)


def _debs(folder, system, packages):
    (folder / "debs" / "partial").mkdir(parents=True)
    options = ["-o", f"Dir::State::status={system}/var/lib/dpkg/status", "-o", "Debug::NoLocking=1"]
    options += ["-o", f"Dir::Cache::archives={folder}/debs", "-o", "Dir::Cache::pkgcache="]
    _run("apt-get", *options, "install", "-y", "--download-only", "--no-install-recommends", *packages)
    (folder / "debs" / "Packages").write_text(_run("dpkg-scanpackages", ".", cwd=folder / "debs"))
    (folder / "etc" / "apt").mkdir(parents=True)
    (folder / "etc" / "apt" / "sources.list").write_text("deb [trusted=yes] file:/debs ./\n")


def _wheels(folder, requirements):
    options = ["--only-binary=:all:", "--python-version=3.11", "--dest", folder / "wheels"]
    _run(sys.executable, "-m", "pip", "download", *options, *requirements)


def write_archive(path):
    packages = re.search(r"--no-install-recommends ([^\\]+)", (ROOT / "deploy/Dockerfile").read_text())[
        1
    ].split()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = project["project"]["dependencies"] + project["build-system"]["requires"]
    system = _cached("system", "bookworm", _system)
    debs = _cached("debs", packages, lambda folder: _debs(folder, system, packages))
    wheels = _cached("wheels", requirements, lambda folder: _wheels(folder, requirements))
    parts = ["-C", system, ".", "-C", debs, "debs", "-C", wheels, "wheels"]
    _run(
        "tar", "-cf", path, "--exclude=./var/cache/apt/archives/*", "--exclude=./etc/apt/sources.list", *parts
    )
    _run("tar", "-rf", path, "-C", debs, "etc/apt/sources.list")
