"""A ZooKeeper for one job. A keeper process restarts it, and removes it when the launcher goes."""

import contextlib
import fcntl
import functools
import glob
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pscluster.common.errors import InputError
from pscluster.common.net.ports import PortRange, take_port
from pscluster.deploy.membership.ensemble import Ensemble, Peer
from pscluster.deploy.stop_signals import die_with

MAIN = "org.apache.zookeeper.server.quorum.QuorumPeerMain"
JAVA_OPTIONS = ("-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")
DEBIAN_JAR = Path("/usr/share/java/zookeeper.jar")
_LOGIN_OPTIONS = ("-Djava.security.auth.login.config=jaas.conf", "-Dzookeeper.fips-mode=false")
"""In FIPS mode, which newer releases have by default, servers cannot log in to each other by password."""
MAX_QUICK_DEATHS = 3
STEADY_SECONDS = 10.0


def _class_path() -> str | None:
    """Returns ZooKeeper's class path. An unpacked release in $ZOOKEEPER_HOME overrules Debian's package."""
    home = os.environ.get("ZOOKEEPER_HOME")
    if home:
        return f"{home}/lib/*:{home}/*" if any(Path(home).glob("**/zookeeper*.jar")) else None
    return str(DEBIAN_JAR) if DEBIAN_JAR.exists() else None


def find() -> list[str]:
    """Returns the command that starts ZooKeeper. Raises InputError."""
    java = shutil.which("java", path=f"{os.environ.get('JAVA_HOME', '/nonexistent')}/bin") or shutil.which(
        "java"
    )
    class_path = _class_path()
    if java and class_path:
        return [java, *JAVA_OPTIONS, "-cp", class_path, MAIN, "zoo.cfg"]
    lack = "Java is not on the PATH" if class_path else "this machine has none"
    if not class_path and os.environ.get("ZOOKEEPER_HOME"):
        lack = f"ZOOKEEPER_HOME={os.environ['ZOOKEEPER_HOME']} holds no zookeeper*.jar"
    raise InputError(
        f"a job on several hosts needs ZooKeeper, and {lack}; install it on this machine only "
        "(`apt-get install zookeeper`, or unpack a release and set ZOOKEEPER_HOME), "
        "or name a running one with --zookeeper HOST:PORT"
    )


@contextlib.contextmanager
def private_zookeeper(
    command: list[str], address: str, session_timeout: float, log: Path, ports: PortRange | None = None
) -> Iterator[str]:
    """Runs a ZooKeeper for the block, and yields its address at once.

    It starts while the members do, and they wait for it.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family) as reservation, log.open("ab") as output:
        # Bound but not listening, the port is kept from others, while ZooKeeper may still take it.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        take_port(lambda port: reservation.bind((address, port)), address, ports, reserve=True)
        port = reservation.getsockname()[1]
        if sys.platform != "linux":
            reservation.close()
        with _kept(command, {"zoo.cfg": _config(address, port, session_timeout)}, output):
            yield f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


@contextlib.contextmanager
def ensemble_server(
    command: list[str], ensemble: Ensemble, own: Peer, log: Path | None, parent: Path | None = None
) -> Iterator[None]:
    """Runs one server of an ensemble for the block. Its data lies in `parent`, or in the temporary folder."""
    config = _config(own.address, own.client_port, ensemble.session_timeout, ensemble.settings(own))
    command = [command[0], *_LOGIN_OPTIONS, *command[1:]]
    with (
        (log or Path(os.devnull)).open("ab") as output,
        _kept(command, {"zoo.cfg": config, **ensemble.files(own)}, output, parent),
    ):
        yield


def _config(address: str, port: int, session_timeout: float, more: dict[str, object] | None = None) -> str:
    settings = {
        "tickTime": 100,
        "minSessionTimeout": 200,
        "maxSessionTimeout": round(max(session_timeout, 60) * 1000),
        "dataDir": "data",
        "clientPort": port,
        "clientPortAddress": address,
        "admin.enableServer": "false",
        "maxClientCnxns": 0,
        "forceSync": "no",
        "preAllocSize": 1024,
    }
    return "".join(f"{key}={value}\n" for key, value in (settings | (more or {})).items())


@contextlib.contextmanager
def _kept(
    command: list[str], files: dict[str, str], output: IO[bytes], parent: Path | None = None
) -> Iterator[None]:
    """Runs a keeper for the block. The files may hold a password, so they go through its input."""
    keeper = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(parent or ""), *command],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    try:
        assert keeper.stdin
        keeper.stdin.write(json.dumps(files).encode() + b"\n")
        yield
    finally:
        try:
            keeper.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            keeper.kill()
            keeper.wait()


def _lock(folder: Path) -> None:
    """Holds the folder until this process ends. Raises BlockingIOError if another does."""
    fcntl.flock(os.open(folder, os.O_RDONLY | os.O_NOFOLLOW), fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_if_abandoned(folder: Path) -> None:
    """A power cut leaves a keeper's folder behind. `data` is made only after the keeper has locked that."""
    with contextlib.suppress(OSError):
        if folder.lstat().st_uid == os.getuid() and (folder / "data").is_dir():
            _lock(folder)
            shutil.rmtree(folder)


def _keep(files: dict[str, str], parent: str, command: list[str]) -> None:
    """Runs ZooKeeper until this process's input ends, and restarts it if it dies.

    Sessions and znodes are on the disk, so they outlive a restart.
    """
    for number in (signal.SIGTERM, signal.SIGHUP):  # The launcher needs ZooKeeper to save a last checkpoint.
        signal.signal(number, lambda *_: None)
    prefix = f"pscluster-zookeeper-{socket.gethostname()}@"
    for earlier in Path(parent or tempfile.gettempdir()).glob(f"{glob.escape(prefix)}*"):
        _remove_if_abandoned(earlier)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent or None) as folder:
        _lock(Path(folder))
        Path(folder, "data").mkdir()
        for name, text in files.items():
            Path(folder, name).write_text(text)
        deaths, tie = 0, functools.partial(die_with, os.getpid(), "java")
        while deaths <= MAX_QUICK_DEATHS:
            began = time.monotonic()
            server = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, preexec_fn=tie)
            try:
                while server.poll() is None:
                    if select.select([0], [], [], 0.2)[0]:
                        return
            finally:
                server.kill()
                server.wait()
            deaths = 1 if time.monotonic() - began > STEADY_SECONDS else deaths + 1
            print(f"ZooKeeper ended with status {server.returncode}", flush=True)


if __name__ == "__main__":
    _keep(json.loads(sys.stdin.readline()), sys.argv[1], sys.argv[2:])
