"""Runs Debian's ZooKeeper as a container's first process, with timers that suit short sessions."""

import contextlib
import re
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from pscluster.common.errors import InputError, JobFailed
from pscluster.common.net.keys import Keys, new_secret
from pscluster.common.registry.znodes import (
    ANSWER_SECONDS,
    BASE,
    NO_ANSWER,
    answer,
    close_client,
    make_client,
)
from pscluster.deploy.cli import run
from pscluster.deploy.membership.private_zookeeper import DEBIAN_JAR, JAVA_OPTIONS, MAIN
from pscluster.deploy.stop_signals import on_stop_signals

PORT = 2181
IDLE_SECONDS = 130.0
"""How long ZooKeeper waits for any member. It is a little longer than members wait for a coordinator."""
GRACE_SECONDS = 3.0
"""The time for members to close their sessions, or for a coordinator to replace a dead run by its own."""
_QUIET = "-Dorg.slf4j.simpleLogger.defaultLogLevel=error"
_CLASS_PATH = f"{DEBIAN_JAR}:/usr/share/java/slf4j-simple.jar"
_SETTINGS = {
    "tickTime": 200,
    "maxSessionTimeout": 3_600_000,
    "clientPort": PORT,
    "maxClientCnxns": 0,
    "admin.enableServer": "false",
    "autopurge.purgeInterval": 1,
    "4lw.commands.whitelist": "srvr,mntr",
}


def _has_ephemerals() -> bool:
    """Returns whether any member has a session. It reads the whole answer, or the server logs an error."""
    with socket.create_connection(("127.0.0.1", PORT), ANSWER_SECONDS) as link, link.makefile("rb") as reply:
        link.sendall(b"mntr")
        return bool(re.search(rb"zk_ephemerals_count\s+[1-9]", reply.read()))


class JobWatch:
    """Tells `command` when a ZooKeeper that serves one job may stop.

    It cannot read the jobs' znodes, so it sees only that jobs come and go, and whether any has a member.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._changes_at_start: int | None = None
        self._job_at = self._member_at = time.monotonic()

    def reason_to_end(self) -> str | None:
        now = time.monotonic()
        with contextlib.suppress(OSError, *NO_ANSWER):
            jobs = answer(self._client.exists_async(BASE))
            changes = jobs.cversion if jobs else 0
            if self._changes_at_start is None:
                self._changes_at_start = changes
            if changes == self._changes_at_start or jobs.numChildren:
                self._job_at = now
            elif now - self._job_at > GRACE_SECONDS:
                return "the job has ended"
            if _has_ephemerals():
                self._member_at = now
        if now - self._member_at > IDLE_SECONDS:
            return f"no job has had a member for {IDLE_SECONDS:g} s"
        return None


def command(
    data: Annotated[Path, typer.Option(metavar="DIR", help="Where its state is kept.")] = Path("zookeeper"),
    one_job: Annotated[bool, typer.Option("--one-job", help="End when a job has come and gone.")] = False,
) -> None:
    """Run a single ZooKeeper server on port 2181."""
    stopping = threading.Event()
    on_stop_signals(lambda _: stopping.set())
    settings, config = {**_SETTINGS, "dataDir": data.absolute()}, data / "zoo.cfg"
    try:
        data.mkdir(parents=True, exist_ok=True)
        config.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    except OSError as error:
        raise InputError(f"cannot write to {data}: {error.strerror}; choose another --data") from None
    client = make_client(f"127.0.0.1:{PORT}", Keys(new_secret(), "watch"), 3.0)
    watch = JobWatch(client)
    server = subprocess.Popen(["java", *JAVA_OPTIONS, _QUIET, "-cp", _CLASS_PATH, MAIN, str(config)])
    try:
        print(f"ZooKeeper starts on port {PORT}", flush=True)
        if one_job:
            client.start_async()
        while not stopping.is_set():
            if server.poll() is not None:
                raise JobFailed(f"ZooKeeper exited with status {server.returncode}")
            if one_job and (reason := watch.reason_to_end()):
                print(f"ZooKeeper stops: {reason}", flush=True)
                break
            time.sleep(0.25)
    finally:
        close_client(client)
        server.kill()  # Whatever it has acknowledged is on the disk.
        server.wait()


if __name__ == "__main__":
    run(command)
