"""Sets up a venv on a host. It is sent there as text, so it uses only the standard library.

Arguments: the start of the venv's path, a link to point at it, the wheel's name and size, and `gpus` or
`cpu`. The wheel comes on standard input, and when that input ends the installation is given up. For a script
with packages of its own, two more arguments give the path of uv and the size of their list, which follows the
wheel as JSON.

Hosts with unlike GPUs may share a home folder, and the libraries for CUDA 12 and 13 overwrite each other. So
each of `KINDS` has its own venv, and each host has a link to the one that suits it.
"""

import configparser
import contextlib
import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

KINDS = ("cuda12", "cuda13", "cpu")
_TURING = 7.5
"""The least compute capability for CUDA 13. A driver shows "13.0" for older cards too."""
_PIP_FILES = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")
_FOR_UV = {
    "index-url": ("UV_DEFAULT_INDEX", " "),
    "extra-index-url": ("UV_INDEX", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", " "),
    "proxy": ("ALL_PROXY", " "),
}
"""For each of pip's settings, uv's variable, and what separates several values there."""


def _nvidia_smi(*options: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *options], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def kind_for_gpus() -> str:
    """Returns the extra whose libraries suit this host's driver and all its cards, or else `cpu`."""
    cuda = re.search(r"CUDA[ A-Z]* Version: *(\d+)", _nvidia_smi())
    if not cuda or int(cuda[1]) < 12:
        return "cpu"
    cards = re.findall(r"(?m)^\d+\.\d+$", _nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader"))
    return "cuda12" if int(cuda[1]) == 12 or any(float(card) < _TURING for card in cards) else "cuda13"


def _end_with_input() -> None:
    while os.read(0, 4096):
        pass
    os.killpg(os.getpid(), signal.SIGKILL)


def _run(cure: str, *command: str) -> None:
    if subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
        sys.exit(cure)


def _pip_settings() -> dict[str, str]:
    """Returns pip's settings on this host, from its files and its variables."""
    own, settings = os.environ.get("PIP_CONFIG_FILE", ""), dict[str, str]()
    files = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error, ValueError):
        files.read([] if own == os.devnull else [*map(os.path.expanduser, _PIP_FILES), own])
    for section in filter(files.has_section, ("global", "install")):
        settings |= {key.replace("_", "-"): value for key, value in files.items(section)}
    return settings | {k[4:].lower().replace("_", "-"): v for k, v in os.environ.items() if k[:4] == "PIP_"}


def _follow_pip() -> list[str]:
    """Sends uv where pip would go, since it reads none of pip's settings. Returns options for it."""
    settings = _pip_settings()
    os.environ.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")  # Like pip, it then looks in every index.
    for key, (variable, separator) in _FOR_UV.items():
        if settings.get(key):
            os.environ.setdefault(variable, separator.join(settings[key].split()))
    return ["--no-index"] if settings.get("no-index", "").lower() in ("1", "true", "yes", "on") else []


def _install_with_pip(venv: Path, name: str, data: bytes, extras: list[str]) -> None:
    cure = "no venv could be made; on Debian and Ubuntu, install python3-venv"
    _run(cure, sys.executable, "-m", "venv", "--clear", str(venv))
    pip = [f"{venv}/bin/python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    cure = "pip failed; if the host needs a proxy or another index, list pip's variables in cluster.env"
    _run(cure, *pip, "--no-input", _placed(venv / name, data, extras))


def _install_with_uv(venv: Path, name: str, data: bytes, extras: list[str], uv: str, wanted: Any) -> None:
    """`wanted` has the fields of the launcher's `Packages`."""
    offline, locked = _follow_pip(), "uv.lock" in wanted["files"]
    shutil.rmtree(venv, ignore_errors=True)
    os.chdir(venv.parent)
    make = [uv, "venv", "--quiet", "--no-project", str(venv), "--python"]
    pythons = [*wanted["pythons"], *([] if locked else [sys.executable])]
    if all(subprocess.run([*make, python], stdin=subprocess.DEVNULL).returncode for python in pythons):
        sys.exit(
            f"uv cannot get a Python {pythons[0]}; install one, or list a proxy's variables in cluster.env"
        )
    (project := venv / "project").mkdir()
    os.chdir(project)
    for file, text in {"requirements.txt": "", **wanted["files"]}.items():
        Path(file).write_text(text, encoding="utf-8")
    cure = (
        f"uv cannot install {wanted['source']} with pscluster; correct the script's requirements, "
        "or if the host needs a proxy or another index, list pip's or uv's variables in cluster.env"
    )
    common = ["--quiet", "--compile-bytecode", "--python", f"{venv}/bin/python"]
    if locked:
        os.environ["UV_PROJECT_ENVIRONMENT"] = str(venv)
        only = ["--frozen", "--no-dev", "--no-install-project", "--no-install-package", "pscluster"]
        _run(cure, uv, "sync", *common, *only)
        with open("constraints.txt", "w") as file:  # What pscluster needs must not move a locked version.
            subprocess.run([uv, "pip", "freeze", "--quiet", *common[-2:]], stdout=file, check=True)
    ours = _placed(venv / name, data, [*extras, *wanted["extras"]])
    lists = ["-r", "requirements.txt", "-c", "constraints.txt", "--no-sources"]
    _run(cure, uv, "pip", "install", *common, *offline, *lists, ours)


def _placed(wheel: Path, data: bytes, extras: list[str]) -> str:
    """Writes the wheel, and returns the requirement for it."""
    wheel.write_bytes(data)
    return f"{wheel}[{','.join(extras)}]" if extras else str(wheel)


def main(
    stem: str, link: str, name: str, size: str, devices: str, uv: str = "", list_size: str = "0"
) -> None:
    data, wanted = sys.stdin.buffer.read(int(size)), sys.stdin.buffer.read(int(list_size))
    with contextlib.suppress(PermissionError):  # A session's leader has its own group already.
        os.setpgid(0, 0)
    threading.Thread(target=_end_with_input, daemon=True).start()
    kind = kind_for_gpus() if devices == "gpus" else "cpu"
    venv, extras = Path(f"{stem}-{kind}"), [] if kind == "cpu" else [kind]
    venv.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{venv}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The launcher keeps the deadline.
        if not (venv / "complete").exists():
            if uv:
                _install_with_uv(venv, name, data, extras, uv, json.loads(wanted))
            else:
                _install_with_pip(venv, name, data, extras)
            (venv / "complete").touch()
        Path(link).unlink(missing_ok=True)
        Path(link).symlink_to(venv.name)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"cannot write to {sys.argv[1]}: {error.strerror}")
