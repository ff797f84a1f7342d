"""Which packages `--install` chooses for a script, and that uv sets them up. All wheels are local ones."""

import dataclasses
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from pscluster.common.errors import InputError
from pscluster.deploy.hosts import installer, uv_setup
from pscluster.deploy.hosts.packages import is_met, requirements_of, script_packages
from pscluster.deploy.hosts.routes import HERE, HostRoute

UV = shutil.which("uv", path=f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")
needs_uv = pytest.mark.skipif(not UV, reason="needs uv")


def packages_of(folder, files):
    for name, text in {"train.py": "", **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return script_packages(folder / "train.py", folder)


def wheel(folder, name, version, needs=(), files=None):
    folder.mkdir(exist_ok=True)
    name = name.replace("-", "_")
    path, about = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            f"{about}/METADATA", "\n".join([*fields, *(f"Requires-Dist: {n}" for n in needs), ""])
        )
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{about}/RECORD", "")
        for file, text in (files or {f"{name}.py": f"VERSION = {version!r}"}).items():
            archive.writestr(file, text)
    return path


def test_a_requirements_file_is_flattened_and_our_own_line_is_left_out(tmp_path):
    text = "pscluster[torch]==0\r\n-r more/base.txt\r\nb >= 2 \\\r\n --hash=sha256:00  # why\r\n-e .[x]"
    files = {
        "requirements.txt": text.encode("utf-16"),  # As PowerShell's `pip freeze >` writes it.
        "more/base.txt": "-i https://example.invalid\na==1\n-c pins.txt\n",
        "more/pins.txt": "c<3\n--no-binary=a,b\n",
        "pyproject.toml": "[project]\ndependencies = ['d']\noptional-dependencies = {x = ['e']}",
        "src/train.py": "",
    }
    packages_of(tmp_path, files)
    found = script_packages(tmp_path / "src/train.py", tmp_path / "src")
    assert found.files == {
        "requirements.txt": "-i https://example.invalid\n--no-binary a\n--no-binary b\n"
        "a==1\nb>=2 --hash=sha256:00\nd\ne\n",
        "constraints.txt": "c<3\n",
    }
    assert found.extras == ("torch",)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("torch=2.4", "requirements.txt:2: 'torch=2.4' is nothing that a host can install"),
        ("-e ../library", "nothing that a host can install"),
        ("a-1-py3-none-any.whl", "the hosts have no"),
        ("-f wheels", "the hosts have no 'wheels'"),
        ("-r requirements.txt", "names this file again"),
        ("--user", "does not know the option --user"),
        ("-e .", "no pyproject.toml beside it"),
    ],
)
def test_a_line_that_no_host_could_follow_is_refused(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        packages_of(tmp_path, {"requirements.txt": f"a\n{line}\n"})


def test_without_a_list_the_imports_get_the_launchers_versions(tmp_path):
    assert packages_of(tmp_path, {"train.py": "import os, numpy, pscluster"}) is None
    files = {"train.py": "from library import x", "library/x.py": "import pytest", "other.py": "import mypy"}
    found = packages_of(tmp_path, files)
    assert found.needs == [f"pytest=={pytest.__version__}"] and all(map(is_met, found.needs))
    assert f"pluggy=={importlib.metadata.version('pluggy')}\n" in found.files["constraints.txt"]
    assert not is_met("pytest<1") and not is_met("no-such-package") and is_met("absent; python_version<'3'")


def test_a_pyproject_without_a_lock_adds_its_dependencies_in_the_launchers_versions(tmp_path):
    text = "[project]\ndependencies = ['pscluster', 'pytest>1'{}]"
    found = packages_of(tmp_path, {"pyproject.toml": text.format("")})
    assert found.needs == [f"pytest=={pytest.__version__}"] and "pluggy==" in found.files["constraints.txt"]
    found = packages_of(tmp_path, {"pyproject.toml": text.format(", 'absent<2', 'numpy<1'")})
    assert found.needs[1:] == ["absent<2", "numpy<1"] and "numpy" not in found.files["constraints.txt"]
    with pytest.raises(InputError, match=r"pyproject\.toml: project\.dependencies is no list"):
        packages_of(tmp_path, {"pyproject.toml": text.format(", 'torch=2'")})


def test_a_host_that_lacks_a_locked_extra_of_ours_does_not_meet_the_lock(tmp_path):
    lock = "[[package]]\nsource.virtual = '.'\nname = 'p'\n"
    lock += "dependencies = [{name = 'pscluster', extra = ['torch']}]"
    assert packages_of(tmp_path, {"uv.lock": lock, "pyproject.toml": ""}).needs == ["pscluster[torch]"]


def test_a_framework_brings_what_our_adapter_needs(tmp_path):
    pytest.importorskip("accelerate")
    found = packages_of(tmp_path, {"train.py": "from pscluster.transformers import Trainer"})
    assert [need.partition("==")[0] for need in found.needs] == ["accelerate", "torch", "transformers"]
    assert "+" not in found.files["requirements.txt"]


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """pip's variables name a folder of wheels, and uv has none of its own but these. Returns the folder."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    settings = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path / "wheels", "PIP_CONFIG_FILE": os.devnull}
    settings |= {"UV_OFFLINE": 1, "UV_NO_CONFIG": 1, "UV_CACHE_DIR": tmp_path / "uv-cache"}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PATH", f"{Path(UV).parent}:{Path(sys.executable).resolve().parent}", prepend=":")
    return tmp_path / "wheels"


@needs_uv
@pytest.mark.parametrize("kind", ["requirements.txt", "uv.lock"])
def test_uv_installs_the_projects_versions_and_not_the_newest(tmp_path, offline, kind):
    project, files = tmp_path / "project", {"requirements.txt": "pscluster\nmine==1\nshared<2"}
    wheel(offline, "mine", "1", ["shared"]), wheel(offline, "shared", "1")
    if kind == "uv.lock":
        text = "[project]\nname = 'p'\nversion = '1'\nrequires-python = '>=3.11'\ndependencies = ['mine']"
        packages_of(project, files := {"pyproject.toml": text})
        subprocess.run(
            [UV, "lock", "--quiet", "--no-index", "--find-links", offline], cwd=project, check=True
        )
    wheel(offline, "mine", "2"), wheel(offline, "shared", "2"), wheel(offline, "further", "1")
    ours = wheel(tmp_path, "ours", "1", ["shared", "further"])
    found = packages_of(project, files)
    assert found.source == str(project / kind) and "mine==1" in found.needs
    data, wanted = ours.read_bytes(), json.dumps(dataclasses.asdict(found)).encode()
    words = [tmp_path / "venv", tmp_path / "link", ours.name, len(data), "cpu", UV, len(wanted)]
    command = [sys.executable, "-P", installer.__file__, *map(str, words)]
    with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE) as process:
        process.stdin.write(data + wanted)
        assert process.wait(120) == 0
    code = "import mine, shared, further, ours; print(mine.VERSION, shared.VERSION)"
    assert subprocess.check_output([tmp_path / "link/bin/python", "-c", code]) == b"1 1\n"


@needs_uv
@pytest.mark.slow
def test_a_host_without_uv_or_python_gets_both(tmp_path, offline):
    """The Python that uv downloads is an archive made here, which leads to this machine's."""
    tools, build, version = tmp_path / "tools", tmp_path / "python", sys.version_info
    tools.mkdir()
    for name in ("mkdir", "uname", "ln", "head", "wc", "chmod", "mv", "rm"):
        (tools / name).symlink_to(shutil.which(name))
    library = build / "lib" / f"python{version[0]}.{version[1]}"
    library.mkdir(parents=True), (build / "bin").mkdir()
    header = "# system configuration generated and used by the sysconfig module"  # uv insists on it.
    (library / "_sysconfigdata__linux.py").write_text(header + '\nbuild_time_vars = {"prefix": "/install"}\n')
    (program := build / "bin" / library.name).write_text(
        f'#!/bin/sh\nexec {Path(sys.executable).resolve()} "$@"\n'
    )
    program.chmod(0o755)
    with tarfile.open(archive := tmp_path / "python.tar.gz", "w:gz") as file:
        file.add(build, "python")
    entry = {"name": "cpython", "arch": {"family": os.uname().machine, "variant": None}, "os": "linux"}
    entry |= {"libc": "gnu", "major": version[0], "minor": version[1], "patch": version[2], "prerelease": ""}
    entry |= {"url": archive.as_uri(), "sha256": None, "variant": None}
    (listing := tmp_path / "downloads.json").write_text(json.dumps({"only": entry}))
    env = {"PATH": str(tools), "HOME": str(tmp_path / "home"), "UV_PYTHON_DOWNLOADS_JSON_URL": str(listing)}
    routes = {"bare": HostRoute("local", HERE.command, env=env)}

    assert uv_setup.give_uv(routes, print) == {}
    (sent,) = (tmp_path / "home/.cache/pscluster").iterdir()
    assert sent.read_bytes() == Path(UV).read_bytes()
    pythons, problems = uv_setup.give_python(routes, print)
    assert not problems and list((tmp_path / "home/.local/share/uv/python").glob("cpython-*"))
    assert subprocess.check_output([pythons["bare"], "-V"]).split()[1].decode() == sys.version.split()[0]

    shutil.rmtree(tmp_path / "home/.local"), archive.unlink()
    assert "uv cannot get Python" in uv_setup.give_python(routes, print)[1]["bare"]


SCRIPT = """
import numpy as np
import mine, pscluster

print("mine is", mine.VERSION)
client = pscluster.Client()
w = np.zeros(3, np.float32)
client.register({"w": w}, samples=8, batch=8, steps=3, optimizer={"type": "sgd", "lr": 1})
while client.pull():
    client.push({"w": np.ones(3, np.float32)})
"""


@needs_uv
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_script_on_a_host_gets_its_packages_and_follows_a_change(network, launch_on, offline):
    """Stand-ins for pscluster's own dependencies lead to this machine's copies, so nothing is fetched."""
    for need in requirements_of("pscluster", ()):
        files = {f"{need.name}.pth": sysconfig.get_path("purelib")}
        wheel(offline, need.name, importlib.metadata.version(need.name), files=files)
    wheel(offline, "mine", "1"), wheel(offline, "mine", "2")
    project = network.private / "project"
    options = {"cluster__env": "[PIP_NO_INDEX, PIP_FIND_LINKS, PIP_CONFIG_FILE, UV_OFFLINE]"}

    def launch(requirement, *arguments):
        packages_of(project, {"train.py": SCRIPT, "requirements.txt": requirement})
        return launch_on(["host1"], project / "train.py", *arguments, **options)

    assert "--install failed" in (output := launch("mine==3", "--install").wait(2, 300).output)
    assert "mine==3" in output.partition("--install failed")[2]
    run = launch("mine==1", "--install").wait(0, 300)
    assert "mine is 1" in run.output and list(run.weights["w"]) == [-3] * 3
    assert "mine is 2" in launch("mine==2", "--install").wait(0, 300).output
    for arguments in (["--install"], []):
        output = launch("mine==2", *arguments).wait().output
        assert "mine is 2" in output and "installing" not in output
    network.assert_clean()
