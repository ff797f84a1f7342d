"""How a command gets to a host: through ssh, through srun, or directly on this machine.

The command line is always the same: a shell that reads one line and runs it. Paths and environment values
travel in that line, quoted once, so no login shell reads them and `ps` does not show them.
"""

import math
import os
import re
import shlex
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pscluster.common.errors import InputError
from pscluster.deploy.placement.multi_host import HostEntry

SHELL = ("sh", "-c", 'read -r _ps_line && eval "$_ps_line"')
CONNECT_SECONDS = 10
_PRELUDE = "_ps_nl=$(printf '\\n.'); _ps_nl=${_ps_nl%.}"

Via = Literal["ssh", "srun", "local"]


def quote(text: str) -> str:
    """Returns the text as one word of a route's script, whatever it holds, newlines included."""
    return '"$_ps_nl"'.join(map(shlex.quote, text.split("\n")))


@dataclass(frozen=True)
class HostRoute:
    """The command that leads to a shell on one host. `RemoteProcess` runs it."""

    via: Via
    command: Sequence[str]
    exports: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The variables that are set on the host."""
    env: Mapping[str, str] | None = field(default=None, repr=False)
    """The environment of `command` itself, if it is not this process's."""

    def opening(self, script: str) -> bytes:
        """Returns the line that makes the shell run `script`, which gets the rest of the input."""
        exports = [f"export {name}={quote(value)}" for name, value in self.exports.items()]
        # `echo` ends a line that a login script left unfinished.
        return os.fsencode("; ".join(["echo", _PRELUDE, *exports, script]) + "\n")


HERE = HostRoute("local", ("/bin/sh", *SHELL[1:]))


def exports(names: Sequence[str], notices: list[str]) -> dict[str, str]:
    """Returns the values of the variables that `cluster.env` lists."""
    for index, name in enumerate(names):
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise InputError(
                "expected only a variable's name, such as HF_HOME; export its value before ps-launch",
                key=("cluster", "env", index),
            )
        if name not in os.environ:
            notices.append(f"cluster.env lists {name}, which is not set here, so it is not sent")
    return {name: os.environ[name] for name in names if name in os.environ}


def is_here(entry: HostEntry, ssh: str | None) -> bool:
    """Returns whether the host is this machine. With an `--ssh` of the user's own, only `localhost` is."""
    own = () if ssh else ("127.0.0.1", "::1", socket.gethostname().lower())
    return entry.name.lower() in ("localhost", *own) and not entry.user and not entry.port


def with_tunnel(route: HostRoute, port: int, end: tuple[str, int]) -> HostRoute:
    """Returns an ssh route that also leads from `port` on the host's loopback to `end` on this machine."""
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(end[0], end[0])
    options = ["-R", f"127.0.0.1:{port}:{f'[{address}]' if ':' in address else address}:{end[1]}"]
    if os.path.basename(route.command[0]) == "ssh":
        options.append("-oExitOnForwardFailure=yes")
    return replace(route, command=[*route.command[:-2], *options, *route.command[-2:]])


def route_to(entry: HostEntry, ssh: str | None, variables: Mapping[str, str], patience: float) -> HostRoute:
    """Returns the route to a host.

    Its ssh outlasts a silence of `patience` seconds, whatever the user's configuration says.
    """
    if is_here(entry, ssh):
        return HostRoute("local", HERE.command, variables)
    try:
        command = shlex.split("ssh" if ssh is None else ssh)
    except ValueError as error:
        raise InputError(f"--ssh {ssh!r}: {str(error).lower()}; write it as in a shell") from None
    if not command:
        raise InputError("--ssh is empty; give a command such as 'ssh -i KEY', or drop the option")
    command = [os.path.expanduser(word) for word in command]
    if os.path.basename(command[0]) == "ssh":
        options = {"BatchMode": "yes", "ConnectTimeout": CONNECT_SECONDS, "RemoteCommand": "none"}
        options |= {"ServerAliveInterval": math.ceil(patience / 4), "ServerAliveCountMax": 5}
        command += ["-T", *(f"-o{key}={value}" for key, value in options.items())]
    if entry.port:
        command += ["-p", str(entry.port)]
    target = f"{entry.user}@{entry.name}" if entry.user else entry.name
    return HostRoute("ssh", [*command, target, f"exec {shlex.join(SHELL)}"], variables)
