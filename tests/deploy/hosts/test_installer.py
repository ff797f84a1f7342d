"""Which libraries `--install` gives a host. nvidia-smi is a stand-in, and the wheel is a tiny one."""

import io
import subprocess
import sys
import zipfile

import pytest

from pscluster.deploy.hosts import installer


@pytest.fixture
def driver(tmp_path, monkeypatch):
    def install(cuda, capabilities):
        (tmp_path / "nvidia-smi").write_text(
            f'#!/bin/sh\n[ $# = 0 ] && echo "| CUDA Version: {cuda} |" || printf "%s\\n" {capabilities}\n'
        )
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    return install


@pytest.mark.parametrize(
    ("cuda", "capabilities", "kind"),
    [
        ("13.0", "9.0 12.0", "cuda13"),
        ("14.1", "7.5", "cuda13"),
        ("13.0", "8.6 6.1", "cuda12"),
        ("13.0", "7.0", "cuda12"),
        ("12.4", "9.0", "cuda12"),
        ("11.4", "3.7", "cpu"),
    ],
)
def test_the_driver_and_the_oldest_card_decide(driver, cuda, capabilities, kind):
    driver(cuda, capabilities)
    assert installer.kind_for_gpus() == kind


def wheel(name, metadata=""):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        folder = f"{name}-1.dist-info"
        archive.writestr(f"{folder}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{metadata}")
        archive.writestr(f"{folder}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{folder}/RECORD", "")
    return data.getvalue()


@pytest.mark.slow
def test_unlike_hosts_that_share_a_home_each_get_their_own_libraries(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    hosts, extras = {"v100": ("7.0", "cuda12"), "h100": ("9.0", "cuda13")}, ""
    for _, kind in hosts.values():
        (tmp_path / f"for_{kind}-1-py3-none-any.whl").write_bytes(wheel(f"for_{kind}"))
        extras += f"Provides-Extra: {kind}\nRequires-Dist: for_{kind}; extra == '{kind}'\n"
    data, home = wheel("ours", extras), tmp_path / "home"
    for name, (capability, _) in hosts.items():
        driver("13.0", capability)
        words = [home / "venv", home / name, "ours-1-py3-none-any.whl", str(len(data)), "gpus"]
        command = [sys.executable, "-P", installer.__file__, *words]
        with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE) as process:
            process.stdin.write(data)
            assert process.wait(120) == 0
    for name, (_, kind) in hosts.items():
        libraries = (home / name).glob("lib/*/site-packages/for_*")
        assert [path.name for path in libraries] == [f"for_{kind}-1.dist-info"]
