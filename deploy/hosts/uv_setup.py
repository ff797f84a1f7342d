"""Gives hosts uv, and through it a Python if they have none that will do. It needs only a shell there."""

import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from pscluster.deploy.hosts.errands import Errand, run_errands
from pscluster.deploy.hosts.routes import HostRoute
from pscluster.worker.tools.terminal import Tell

WANTED = "uv>=0.9"
SECONDS = 1800.0
CACHE = '"${XDG_CACHE_HOME:-$HOME/.cache}"/pscluster'
UV = f'{CACHE}/uv-"$(uname -m)"'
"""In a shell's words, where a host has its uv: a link to its own, or a copy that the launcher has sent."""
_PLATFORMS = {
    "Linux x86_64": "manylinux2014_x86_64",
    "Linux aarch64": "manylinux_2_28_aarch64",
    "Darwin arm64": "macosx_11_0_arm64",
}
_ANSWER = "pscluster-uv "
_LOOK = (
    f'mkdir -p {CACHE} || exit; for _ps_uv in {UV} "$(command -v uv)" "$HOME/.local/bin/uv"; do '
    # A uv before 0.9 lacks options that the installer uses.
    """case "$("$_ps_uv" --version 2>/dev/null)" in 'uv 0.'[0-8].*) ;; uv*) """
    f'[ "$_ps_uv" = {UV} ] || ln -sf "$_ps_uv" {UV}; echo {_ANSWER}here; exit;; esac; done; '
    f'echo {_ANSWER}"$(uname -sm)"'
)


class NoUv(Exception):
    """Why a host cannot be given uv, with the cure."""


def _fetch(kind: str) -> bytes:
    """Returns the program for hosts of this kind: this machine's own, or else the package index's."""
    if (own := shutil.which("uv")) and kind == f"{platform.system()} {platform.machine()}":
        program = Path(own).read_bytes()
        if not program.startswith(b"#!"):  # That would be a version manager's stand-in.
            return program
    cure = "install uv there, as docs.astral.sh/uv describes"
    if kind not in _PLATFORMS:
        raise NoUv(f"it has no uv, and none is known for {kind}; {cure}")
    with tempfile.TemporaryDirectory() as folder:
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--platform", _PLATFORMS[kind]]
        command = [sys.executable, "-m", "pip", "install", *options, "--target", folder, WANTED]
        try:
            done = subprocess.run(command, input="", capture_output=True, text=True, timeout=SECONDS)
            return Path(folder, "bin", "uv").read_bytes()
        except subprocess.TimeoutExpired:
            why = f"no end after {SECONDS:g} s"
        except OSError:
            why = next((line for line in done.stderr.splitlines() if "ERROR" in line), done.stderr.strip())
    raise NoUv(f"it has no uv, and pip on this machine cannot fetch one ({why[:300]}); {cure}")


def _answer(errand: Errand) -> str:
    answers = [line.removeprefix(_ANSWER) for line in errand.lines if line.startswith(_ANSWER)]
    return answers[-1] if answers and errand.status == 0 else ""


def _why(errand: Errand) -> str:
    if errand.status is None:
        return f"no end after {SECONDS:g} s"
    return " / ".join(line.strip()[:300] for line in errand.lines[-3:]) or "it printed nothing"


def give_uv(routes: Mapping[str, HostRoute], tell: Tell) -> dict[str, str]:
    """Sees to it that each host has `UV`. Returns the problems, by host."""
    looks = [Errand(host, route, _LOOK, b"", SECONDS) for host, route in routes.items()]
    run_errands(looks, "looking for uv", tell)
    problems = {look.host: _why(look) for look in looks if not _answer(look)}
    sendings = []
    for kind in {_answer(look) for look in looks} - {"", "here"}:
        lacking = [look for look in looks if _answer(look) == kind]
        try:
            program = _fetch(kind)
        except NoUv as why:
            problems |= {look.host: str(why) for look in lacking}
            continue
        draft = f'{UV}."$(uname -n)".$$'
        script = (
            f"head -c {len(program)} > {draft} && [ $(wc -c < {draft}) = {len(program)} ] "
            f"&& chmod +x {draft} && {draft} --version && mv -f {draft} {UV} "
            f"&& echo {_ANSWER}here || {{ rm -f {draft}; exit 1; }}"
        )
        sendings += [Errand(look.host, look.route, script, program, SECONDS) for look in lacking]
    run_errands(sendings, "sending uv", tell)
    for errand in sendings:
        if not _answer(errand):
            problems[errand.host] = f"the uv that was sent does not run ({_why(errand)}); install uv there"
    return problems


def give_python(routes: Mapping[str, HostRoute], tell: Tell) -> tuple[dict[str, str], dict[str, str]]:
    """Has uv find or download this version of Python. Returns its paths and the problems, by host."""
    version = f"{sys.version_info[0]}.{sys.version_info[1]}"
    find = f"{UV} python find --no-project --system {version}"
    script = (
        f"cd {CACHE} && {{ {find} >/dev/null 2>&1 || {UV} python install --quiet --no-bin {version}; }} "
        f'</dev/null && _ps_python=$({find}) && echo {_ANSWER}"$_ps_python"'
    )
    errands = [Errand(host, route, script, b"", SECONDS) for host, route in routes.items()]
    run_errands(errands, f"uv is downloading Python {version}", tell)
    cure = "install Python there, or list uv's UV_PYTHON_INSTALL_MIRROR or a proxy's variables in cluster.env"
    problems = {
        e.host: f"uv cannot get Python {version} ({_why(e)}); {cure}" for e in errands if not _answer(e)
    }
    return {errand.host: _answer(errand) for errand in errands if _answer(errand)}, problems
