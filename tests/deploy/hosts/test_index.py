"""`--install` with real packages, on hosts that have none of the launcher's. The index is the test's own.

pip fills it from this machine's index, or else `$PSCLUSTER_TEST_WHEELS` names a folder that has the wheels.
"""

import importlib.metadata
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from packaging.utils import parse_wheel_filename
from safetensors.numpy import load_file

from pscluster.deploy.hosts import wheel
from pscluster.deploy.hosts.packages import requirements_of
from tests.deploy.hosts.test_packages import SCRIPT, UV, needs_uv, packages_of
from tests.harness import Process, assert_close, wait_until

pytestmark = [pytest.mark.slow, needs_uv, pytest.mark.timeout(3600)]

DEBIAN = Path("/usr/bin/python3").resolve()
TABULATE = SCRIPT.replace("import mine,", "import sys, tabulate,").replace(
    '"mine is", mine.VERSION', '"tabulate", tabulate.__version__, "on", sys.base_prefix'
)
TORCH = """
import importlib, sys
import torch
from safetensors.torch import save_file

torch.manual_seed(0)
model, x = torch.nn.Linear(4, 2), torch.randn(8, 4)
optimizer = torch.optim.Adam(model.parameters(), 0.1)
if sys.argv[1:]:
    for _ in range(3):
        optimizer.zero_grad(), model(x).square().mean().backward(), optimizer.step()
    sys.exit(save_file(model.state_dict(), sys.argv[1]))

import pscluster.torch as ps

print("torch", torch.__version__, "in", sys.prefix)
job = ps.join(model, optimizer)
for (batch,) in job.batches(torch.utils.data.TensorDataset(x), batch=8, steps=3):
    (loss := model(batch).square().mean()).backward()
    job.step(loss=loss)
"""


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    if folder := os.environ.get("PSCLUSTER_TEST_WHEELS"):
        return Path(folder)
    folder = tmp_path_factory.mktemp("wheels")
    own = {f"{d.name}=={d.version.partition('+')[0]}" for d in importlib.metadata.distributions()}
    (pins := folder / "pins.txt").write_text("\n".join(pin for pin in own if not pin.startswith("tabulate=")))
    wanted = [*map(str, requirements_of("pscluster", ["torch"])), "tabulate==0.8.10"]
    command = [sys.executable, "-m", "pip", "download", "-q", "-d", folder, "-c", pins, *wanted]
    if subprocess.run(command).returncode:
        pytest.skip("pip cannot download the packages")
    return folder


@pytest.fixture
def index(network, wheels, started, monkeypatch):
    """Serves a folder from the switch, and returns it and its URL. The hosts' own pip.conf names it."""
    served, url = network.private / "served", f"http://{network.switch.address}:8000"
    for path in wheels.glob("*.whl"):
        (folder := served / "simple" / parse_wheel_filename(path.name)[0]).mkdir(parents=True, exist_ok=True)
        (folder / path.name).symlink_to(path)
    serve = [sys.executable, "-m", "http.server", "-b", network.switch.address, "-d", served, 8000]
    started.append(
        server := Process([*network.switch.prefix, *serve], network.folder, {"PYTHONUNBUFFERED": "1"})
    )
    wait_until(lambda: "Serving" in server.output, lambda: server.output)
    monkeypatch.setenv("PATH", str(Path(UV).parent), prepend=":")
    launchers = {Path(own).parent for own in (UV, sys.executable, os.path.realpath(UV))}
    for host in network.hosts:
        for folder in filter(os.path.isdir, {*(own.parent for own in launchers), "/etc/xdg/pip"}):
            if not DEBIAN.is_relative_to(folder):
                host.hide(folder)
        (settings := host.folder / "home/.config/pip").mkdir(parents=True)
        text = f"[global]\nindex-url = {url}/simple\ntrusted-host = {network.switch.address}\n"
        (settings / "pip.conf").write_text(text)
    yield served, url
    server.kill()


def trains_with_tabulate(run):
    run.wait(0, 1500)
    assert "tabulate 0.8.10" in run.output and list(run.weights["w"]) == [-3] * 3
    return run.output


def test_requirements_for_a_worker_and_pip_for_a_server(network, launch_on, index):
    project = network.private / "project"
    text = f"--trusted-host {network.switch.address}\n--prefer-binary\npscluster\ntabulate<0.9\nnumpy>=2\n"
    packages_of(project, {"train.py": TABULATE, "requirements.txt": text})
    lines = ["host1 servers=0", "host2 workers=0 servers=1"]
    assert "add --install" in launch_on(lines, project / "train.py").wait(2).output
    trains_with_tabulate(launch_on(lines, project / "train.py", "--install"))
    assert "installing" not in trains_with_tabulate(launch_on(lines, project / "train.py", "--install"))
    assert not list(network.hosts[1].folder.glob("home/.cache/pscluster/*/lib/*/site-packages/tabulate*"))


def test_a_lock_on_a_host_without_python(network, launch_on, index, monkeypatch):
    """The mirror has Debian's Python, packed as uv expects. uv's list of checksums is replaced to suit."""
    (served, url), project, version = index, network.private / "project", sys.version_info
    if DEBIAN.name != f"python{version[0]}.{version[1]}":
        pytest.skip(f"{DEBIAN} is not the launcher's version")
    (served / "pythons/1").mkdir(parents=True)
    with tarfile.open(served / "pythons/1/python.tar.gz", "w:gz", compresslevel=1, dereference=True) as file:
        file.add(DEBIAN, f"python/bin/{DEBIAN.name}")
        left_out = ("config-", "test", "sitecustomize", "_sysconfigdata__linux")
        for path in Path("/usr/lib", DEBIAN.name).iterdir():
            if not path.name.startswith(left_out):
                file.add(path, f"python/lib/{DEBIAN.name}/{path.name}")
    entry = {"name": "cpython", "arch": {"family": os.uname().machine, "variant": None}, "os": "linux"}
    entry |= {"libc": "gnu", "major": version[0], "minor": version[1], "patch": 2, "prerelease": ""}
    releases = "https://github.com/astral-sh/python-build-standalone/releases/download"  # The mirror's place.
    entry |= {"url": f"{releases}/1/python.tar.gz", "sha256": None, "variant": None}
    (served / "pythons.json").write_text(json.dumps({"only": entry}))
    monkeypatch.setenv("UV_PYTHON_INSTALL_MIRROR", f"{url}/pythons")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS_JSON_URL", f"{url}/pythons.json")
    network.hosts[0].shell(f"mount --bind /bin/false {DEBIAN}")

    (ours := project / "vendor" / wheel.NAME).parent.mkdir(parents=True)
    ours.write_bytes(wheel.build())
    text = f"""
        [project]
        name = 'p'
        version = '1'
        readme = 'README.md'
        requires-python = '=={version[0]}.{version[1]}.*'
        dependencies = ['pscluster', 'tabulate']
        [dependency-groups]
        dev = ['sympy']
        [tool.uv]
        environments = ["sys_platform == 'linux' and implementation_name == 'cpython'"]
        sources.pscluster.path = 'vendor/{wheel.NAME}'
    """
    packages_of(project, {"train.py": TABULATE, "pyproject.toml": text, "README.md": ""})
    lock = f"{UV} lock --quiet --no-cache --python {sys.executable} --default-index {url}/simple"
    network.switch.shell(f"cd {project}; env -i {lock}")
    names = "[UV_PYTHON_INSTALL_MIRROR, UV_PYTHON_DOWNLOADS_JSON_URL]"
    output = trains_with_tabulate(launch_on(["host1"], project / "train.py", "--install", cluster__env=names))
    assert f"on {network.private}/home/.local/share/uv/python/cpython-" in output
    assert not list(network.hosts[0].folder.glob("home/.cache/pscluster/*/lib/*/site-packages/sympy"))


def test_a_pytorch_script_without_a_list_gets_the_launchers_versions(network, launch_on, index, tmp_path):
    torch, project = pytest.importorskip("torch"), network.private / "project"
    packages_of(project, {"train.py": TORCH})
    run = launch_on(["host1"], project / "train.py", "--install").wait(0, 3000)
    assert f"torch {torch.__version__} in {network.private}/home/.cache/pscluster/" in run.output
    subprocess.run([sys.executable, project / "train.py", tmp_path / "alone.safetensors"], check=True)
    assert_close(run.weights, load_file(tmp_path / "alone.safetensors"))


def test_a_pyproject_without_a_lock_brings_what_no_import_shows(network, launch_on, index):
    script = TABULATE.replace("import sys, tabulate,", "tabulate = __import__('tabulate')\nimport sys,")
    text = "[project]\nname = 'p'\ndependencies = ['pscluster', 'tabulate==0.8.10']\n"
    packages_of(project := network.private / "project", {"train.py": script, "pyproject.toml": text})
    trains_with_tabulate(launch_on(["host1"], project / "train.py", "--install"))
