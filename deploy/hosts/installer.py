"""Sets up a venv on a host. It is sent there as text, so it uses only the standard library.

Arguments: the start of the venv's path, a link to point at it, the wheel's name and size, and `gpus` or
`cpu`. The wheel comes on standard input, and when that input ends the installation is given up.

Hosts with unlike GPUs may share a home folder, and the libraries for CUDA 12 and 13 overwrite each other. So
each of `KINDS` has its own venv, and each host has a link to the one that suits it.
"""

import contextlib
import fcntl
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

KINDS = ("cuda12", "cuda13", "cpu")
_TURING = 7.5
"""The least compute capability for CUDA 13. A driver shows "13.0" for older cards too."""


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


def main(stem: str, link: str, name: str, size: str, devices: str) -> None:
    data = sys.stdin.buffer.read(int(size))
    with contextlib.suppress(PermissionError):  # A session's leader has its own group already.
        os.setpgid(0, 0)
    threading.Thread(target=_end_with_input, daemon=True).start()
    kind = kind_for_gpus() if devices == "gpus" else "cpu"
    venv, extra = Path(f"{stem}-{kind}"), "" if kind == "cpu" else f"[{kind}]"
    venv.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{venv}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The launcher keeps the deadline.
        if not (venv / "complete").exists():
            cure = "no venv could be made; on Debian and Ubuntu, install python3-venv"
            _run(cure, sys.executable, "-m", "venv", "--clear", str(venv))
            (venv / name).write_bytes(data)
            pip = [f"{venv}/bin/python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
            cure = (
                "pip failed; if the host needs a proxy or another index, list pip's variables in cluster.env"
            )
            _run(cure, *pip, "--no-input", f"{venv / name}{extra}")
            (venv / "complete").touch()
        Path(link).unlink(missing_ok=True)
        Path(link).symlink_to(venv.name)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"cannot write to {sys.argv[1]}: {error.strerror}")
