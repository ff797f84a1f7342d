"""The program that looks a host over before a job: it reads a question, prints two answers and exits."""

import contextlib
import hashlib
import os
import queue
import socket
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from pscluster.common.errors import InputError, Key
from pscluster.common.net.ports import PortRange, free_ports
from pscluster.deploy.framing import frame, listen, write_all
from pscluster.deploy.hosts.addresses import (
    card_megabits,
    is_loopback,
    is_own,
    own_address,
    resolve,
    zookeeper_problem,
)
from pscluster.deploy.hosts.packages import is_met
from pscluster.deploy.hosts.port_check import MOST_NEEDED
from pscluster.deploy.hosts.wheel import code_digest
from pscluster.deploy.membership import private_zookeeper
from pscluster.deploy.membership.ensemble import Peer, find_peer
from pscluster.deploy.placement.devices import Devices, look

if TYPE_CHECKING:
    from pscluster.common.spec.job import JobSpec


class Question(msgspec.Struct, kw_only=True):
    """What the launcher wants to know of a host."""

    via: str
    name: str
    addr: str | None = None
    gpus: bool = True
    zookeeper: str | None = None
    ports: PortRange | None = None
    job: str = ""
    """The job as JSON, if this host may need its data."""
    only_with_gpu: bool = False
    thorough: bool = False
    """Whether to read all of the data, rather than enough to compare it with another host's."""
    data: str | None = None
    home: str = ""
    """The user's home on the launcher's machine."""
    own_weights: list[str] = []
    """The keys of those files of `model.weights` that are not going to be sent."""
    plugins: list[bytes] = []
    """The sources of `model.plugins`, which the host gets as files only when the job starts."""
    needs: list[str] = []
    """The requirements of a script, if `--install` is given."""
    offer_peer: bool = False
    """Whether the job may want a server of its own ZooKeeper on this host."""


class Facts(msgspec.Struct, tag=True):
    """The first answer, which describes the host itself."""

    machine: str
    python: str
    digest: str
    devices: Devices
    address: str | None
    launcher: str | None
    """Where the launcher's connection came from."""
    problems: list[str]
    free_ports: int = 0
    """How many of the question's `ports` are free."""
    peer: Peer | None = None
    """Where a ZooKeeper server could listen, if that was asked and the host has ZooKeeper."""
    venv: str = ""
    """The name of the folder of this Python's venv."""
    lacking: list[str] = []
    """Those of the question's `needs` that this Python does not meet."""


class Findings(msgspec.Struct, tag=True):
    """The second answer, which describes the job's data on the host."""

    paths: dict[str, str] = {}
    """By key, the job's files that lie elsewhere on this host."""
    info: str = ""
    """After a thorough look, a DataInfo as JSON."""
    tables: dict[str, tuple[int, int]] = {}
    """The rows and the fingerprint of each set."""
    problem: str = ""
    key: Key = ()


def machine_id() -> str:
    """Returns a text that is equal for processes that share a kernel, a network and a host name."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")]
    return hashlib.sha256(os.fsencode(" ".join(map(str.strip, facts)))).hexdigest()[:32]


def _addresses(question: Question) -> tuple[str | None, str | None]:
    """Returns this host's address and the launcher's.

    A host's own name may resolve to 127.0.1.1, so that is tried last.
    """
    mine = launcher = None
    ends = os.environ.get("SSH_CONNECTION", "").replace("::ffff:", "").split()
    if question.via == "ssh" and len(ends) == 4:
        launcher, mine = ends[0], ends[2]
    elif question.via == "srun":
        launcher = os.environ.get("SLURM_LAUNCH_NODE_IPADDR")
    if question.via != "local" and (mine is None or is_loopback(mine)):
        mine = next((a for a in resolve(question.name) if not is_loopback(a) and is_own(a)), None)
    return mine, launcher


def _facts(question: Question) -> Facts:
    problems = []
    address, launcher = _addresses(question)
    if question.addr:
        try:
            address = own_address(question.addr)
        except InputError as error:
            problems.append(f"addr={error}")
    if question.zookeeper and (problem := zookeeper_problem(question.zookeeper)):
        problems.append(problem)
    devices = msgspec.structs.replace(look(gpus=question.gpus), link_megabits=card_megabits(address))
    free = len(free_ports(question.ports, MOST_NEEDED)) if question.ports else 0
    peer = _offer_peer(address, question.ports) if question.offer_peer else None
    return Facts(
        machine_id(), sys.executable, code_digest(), devices, address, launcher, problems, free, peer
    )


def _offer_peer(address: str | None, ports: PortRange | None) -> Peer | None:
    try:
        private_zookeeper.find()
    except InputError:
        return None
    return find_peer(address, ports) if address and not is_loopback(address) else None


def _find(path: str, key: Key, question: Question, *, in_data: bool) -> str:
    """Returns where a file of the job lies on this host, or raises InputError.

    Under `data=` that is the longest tail of `path` that exists there. Otherwise it is `path` itself, or the
    same place below this host's home.
    """
    given = Path(path)
    if question.data and in_data:
        folder = Path(os.path.expanduser(question.data)).absolute()
        places = [folder.joinpath(*given.parts[start:]) for start in range(1, len(given.parts))]
        places += [folder] if key[-1] == "root" else []
        fault = f"there is no {given.name} in {folder}; copy it there, or correct `data=`"
    else:
        places = [given]
        if given.is_relative_to(question.home):
            places.append(Path(os.path.expanduser("~")) / given.relative_to(question.home))
        cure = ", or name its folder with `data=DIR` in the hosts file" if in_data else ""
        fault = f"there is no {' or '.join(dict.fromkeys(map(str, places)))}; copy it to that host{cure}"
    for place in places:
        if os.path.exists(place):
            return str(place)
    raise InputError(fault, key=key)


def _paths(spec: "JobSpec", question: Question) -> dict[str, str]:
    from pscluster.common.spec.bundled import PREFIX
    from pscluster.common.spec.document import dotted
    from pscluster.deploy.hosts.sending import weights_by_key

    assert spec.data, "a script finds its own data"
    data, paths, taken = spec.data, dict[str, str](), dict[str, str]()
    for place, file in data.files.items():
        key = ("data", *place)
        if isinstance(file, str) and not file.startswith(PREFIX):
            found = paths[dotted(key)] = _find(file, key, question, in_data=True)
            if key[-1] != "root" and taken.setdefault(found, file) != file:
                raise InputError(f"{found} would stand for {taken[found]} too; keep their folders", key=key)
        elif not isinstance(file, str) and question.data:
            paths["data.folder"] = os.path.abspath(os.path.expanduser(question.data))
        elif not isinstance(file, str) and data.folder and not data.folder.startswith(PREFIX):
            paths["data.folder"] = _find(data.folder, ("data", "folder"), question, in_data=True)
    for name in question.own_weights:
        paths[name] = _find(weights_by_key(spec)[name], ("model", "weights"), question, in_data=False)
    return paths


def _load_plugins(sources: list[bytes], paths: list[str]) -> None:
    from pscluster.worker.engine.graph.plugins import load_plugins

    with tempfile.TemporaryDirectory() as folder:
        copies = [os.path.join(folder, f"{index}.py") for index in range(len(sources))]
        for copy, source in zip(copies, sources, strict=True):
            Path(copy).write_bytes(source)
        try:
            load_plugins(copies)
        except InputError as error:
            at = int(error.key[-1])
            raise InputError(str(error).replace(copies[at], paths[at]), key=error.key) from None


def _findings(question: Question) -> Findings:
    from pscluster.common.spec.job import JobSpec
    from pscluster.worker.data.sources import read_tables
    from pscluster.worker.engine.train.declare import declare

    spec = JobSpec.model_validate_json(question.job)
    spec = spec.with_paths(paths := _paths(spec, question))
    assert spec.data and spec.model
    if spec.model.plugins:
        _load_plugins(question.plugins, spec.model.plugins)
    loaded = spec.model_copy(update={"model": spec.model.model_copy(update={"plugins": None})})
    info = msgspec.json.encode(declare(loaded).data).decode() if question.thorough else ""
    return Findings(
        paths, info, {phase: (len(t), t.fingerprint()) for phase, t in read_tables(spec.data).items()}
    )


def main() -> None:
    questions: queue.SimpleQueue[Question] = queue.SimpleQueue()
    listen(Question, questions.put)
    question = questions.get()
    facts = _facts(question)
    facts.venv = os.fsencode(Path(sys.prefix).resolve().name).decode(errors="replace")
    facts.lacking = [need for need in question.needs if not is_met(need)]
    write_all(1, frame(facts))
    if question.job and (facts.devices.gpus or not question.only_with_gpu):
        try:
            findings = _findings(question)
        except InputError as error:
            findings = Findings(problem=str(error), key=error.key)
        write_all(1, frame(findings))
    os._exit(0)


if __name__ == "__main__":
    main()
