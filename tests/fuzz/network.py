"""What comes through a socket or a pipe, and the ticket. Every connection stays within this process."""

import asyncio
import functools
import socket
import time
from pathlib import Path

import msgspec
import numpy as np
from msgspec import inspect

from pscluster.common.errors import InputError
from pscluster.common.model.plan import GRAIN, Plan
from pscluster.common.model.tensors import Sync, TensorSpec
from pscluster.common.net import relay
from pscluster.common.net.keys import Keys
from pscluster.common.net.transport import Listener
from pscluster.common.protocol.messages import Refused
from pscluster.common.protocol.wire import MESSAGES, Wire
from pscluster.common.registry.base import Leader, Terms
from pscluster.common.registry.embedded import Alive, Election, EmbeddedRegistry, RegistryServer, ViewRequest
from pscluster.common.registry.gate import Fetch, Inquire, desk_network
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.framing import FrameDecoder, frame
from pscluster.deploy.gate.desk import Desk
from pscluster.deploy.gate.port import GatePort
from pscluster.deploy.hosts.sending import Parcel
from pscluster.deploy.launch.record import JobRecord, read_record
from pscluster.deploy.membership.tickets import Ticket, read_ticket, write_ticket
from pscluster.deploy.supervise.orders import FilePiece, Report
from tests.fuzz.runner import WALL_SECONDS, Seed

KEYS = Keys("a secret of the tests", "job")
LEADER = Leader("coordinator.1", "tcp://127.0.0.1:1", Terms(True, True, 4, 6, 120))


def example(kind):
    """Returns a value of a declared type with every part filled in, so new messages need no seed."""
    match kind:
        case inspect.StructType() if kind.cls is Sync:
            return Sync()
        case inspect.StructType() | inspect.NamedTupleType() | inspect.DataclassType():
            return kind.cls(**{field.name: example(field.type) for field in kind.fields})
        case inspect.UnionType():
            return example(kind.types[0])
        case inspect.LiteralType():
            return kind.values[0]
        case inspect.EnumType():
            return next(iter(kind.cls))
        case inspect.TupleType():
            return tuple(map(example, kind.item_types))
        case inspect.DictType():
            return {example(kind.key_type): example(kind.value_type)}
        case inspect.CollectionType():
            return (example(kind.item_type),)
    return {inspect.StrType: "a", inspect.BytesType: b"a", inspect.BoolType: True}.get(type(kind), 1)


def _message_seeds(examples, wire, take):
    prefix = wire.encode(Inquire()).removesuffix(msgspec.msgpack.encode(Inquire()))
    for number, message in enumerate(examples):
        (path := Path(f"{number}.msgpack")).write_bytes(msgspec.msgpack.encode(message))
        yield Seed(path.name, lambda p=path: take(wire.decode(prefix + p.read_bytes())[0]), Refused, named="")


def messages():
    wire = Wire(KEYS.tag)
    yield from _message_seeds([example(inspect.type_info(kind)) for kind in MESSAGES], wire, wire.encode)


def codecs():
    """The kernels take bare pointers. Whatever the bits are, they must write only their own chunk."""
    from pscluster.common.codec.host import HostCodec
    from pscluster.common.codec.runs import FORMATS

    tensors = [TensorSpec("w", (4101,)), TensorSpec("b", (3,), "buffer"), TensorSpec("n", (5,), "bytes")]
    plan = Plan(tensors, 8 * GRAIN)
    values = np.random.default_rng(0).standard_normal(plan.length(0), np.float32)

    def read(codec):
        packed = np.resize(np.fromfile(codec.name, np.float32), codec.length(0))
        room = np.full((3, len(values)), 7, np.float32)
        codec.decode(0, packed, room[1]), codec.advance(0, packed, values, room[1])
        assert (room[::2] == 7).all()

    for name in FORMATS:
        codec, zeros = HostCodec(plan, name), np.zeros_like(values)
        codec.publish(0, values, zeros, zeros.copy()).tofile(name)
        yield Seed(name, functools.partial(read, codec), ())


def greeting():
    """The file is what a caller adds, bit by bit, to the right answer. Only that answer may be admitted."""
    port, loop = socket.create_server(("127.0.0.1", 0)), asyncio.new_event_loop()
    desk = Listener(desk_network("gate", KEYS, 6), "127.0.0.1")
    gate = GatePort(port, KEYS, desk.endpoint, set, WALL_SECONDS)
    serving = loop.create_task(gate.serve())

    async def call():
        change = Path("change").read_bytes()
        with await relay.dial([(socket.AF_INET, port.getsockname())], 30) as caller:
            challenge = await relay.receive_exactly(caller, relay.CHALLENGE_BYTES)
            right = relay.knock(KEYS, challenge, relay.label(KEYS, relay.DESK))
            caller.send(bytes(a ^ b for a, b in zip(right.ljust(4096), change, strict=False)))
            caller.shutdown(socket.SHUT_WR)
            try:
                heard = await loop.sock_recv(caller, 1)
            except ConnectionResetError:
                heard = b""
        assert heard == (relay.OPEN if change.startswith(bytes(len(right))) else b"") and not serving.done()
        desk.lost()

    Path("change").write_bytes(bytes(relay.KNOCK_BYTES))
    yield Seed("change", lambda: loop.run_until_complete(call()), ())


def registry():
    """The server's thread is stopped, so that its exceptions come here. A session must be able to end."""
    server = RegistryServer(KEYS)
    server._closing = True
    server._thread.join()

    def take(message):
        for session, own in ((b"leader", Alive(4, "", LEADER)), (b"caller", message)):
            server._handle(session, own, 0), server._elect_and_tell(0)
        server._elect_and_tell(10**6)
        left, server._sessions = server._sessions, {}
        assert not left

    view = msgspec.structs.replace(example(inspect.type_info(ViewRequest)), leader=LEADER.id, after=0)
    examples = [Alive(4, "server-0.1", endpoint=LEADER.endpoint), Alive(4, "", LEADER, LEADER.id), view]
    yield from _message_seeds(examples, server._wire, take)


def desk():
    """The desk must answer or drop whatever a ticket's holder says, and open only sessions that can work."""
    server = RegistryServer(KEYS)

    def open_session(timeout, on_change):
        assert timeout is None or timeout < 10**6
        return EmbeddedRegistry(server.endpoint, KEYS, timeout or 4, on_change)

    Path("weights").write_bytes(bytes(9))
    parcel, network = Parcel({"train.py": b"pass"}, {"w": "weights"}), desk_network("gate", KEYS, 6)
    own = Desk(network, open_session, parcel)

    def take(message):
        if answer := own._answer("caller", message, Election(LEADER, frozenset(), False)):
            network.wire.encode(answer)
        if session := own._sessions.pop("caller", None):
            if session.registry:
                session.registry.close()
            assert session.expires_at < time.monotonic() + 10**6

    examples = [Alive(4, "worker-0.1"), Inquire(), Fetch("train.py", 1), Fetch(*own._weights, 1)]
    yield from _message_seeds(examples, network.wire, take)


def frames():
    def read():
        decoder, data = FrameDecoder(Report), Path("pipe").read_bytes()
        try:
            for part in (data[:70], data[70:], b""):
                decoder.feed(part)
        except ValueError as error:
            raise InputError(str(error)) from error

    reports = [frame(example(kind)) for kind in inspect.type_info(Report).types]
    Path("pipe").write_bytes(b"Welcome!".join([frame(example(inspect.type_info(FilePiece))), *reports]))
    yield Seed("pipe", read, named="something else writes")


def tickets():
    """What is accepted is then used as `ps-node` uses it, short of making a connection."""

    def read():
        found = read_ticket(Path("copy.json"))
        assert Keys(found.secret, found.job_id).tag and found.registry.isprintable()
        if found.gate:
            relay.split_address(found.gate)[0].encode("idna")

    ticket, folder = Ticket("job", "s" * 64, "node1:2181", gate="node1.example.org:7000"), RunFolder(".")
    with write_ticket(folder, ticket) as path:
        Path("copy.json").write_bytes(path.read_bytes())
    yield Seed("copy.json", read)
    record = example(inspect.type_info(JobRecord))
    msgspec.structs.replace(record, ticket=ticket, hosts=record.hosts * 2).write(folder)
    yield Seed(folder.record.name, lambda: read_record(folder), named="")
