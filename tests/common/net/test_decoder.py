"""Whatever bytes arrive, the decoder gives a well-typed message or `Refused`."""

import contextlib
import math

import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from msgspec import inspect

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.tensors import Sync
from pscluster.common.protocol.messages import Greet, Refused
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.wire import MESSAGES, PROTOCOL, Wire

TAG = bytes(range(16))
WIRE = Wire(TAG)
PREFIX = b"PSC" + bytes([PROTOCOL]) + TAG


def examples(count):
    return settings(max_examples=count, suppress_health_check=[HealthCheck.too_slow])


def values_of(kind):
    """A strategy made from the declared type, so that new messages and fields are covered as they come."""
    match kind:
        case inspect.IntType():
            return st.integers(-(2**63) if kind.ge is None else kind.ge, kind.le or 2**63 - 1)
        case inspect.FloatType():
            return st.floats(kind.ge, kind.le, allow_nan=False)
        case inspect.StrType():
            return st.text(max_size=8)
        case inspect.BytesType():
            return st.binary(max_size=8)
        case inspect.BoolType():
            return st.booleans()
        case inspect.NoneType():
            return st.none()
        case inspect.LiteralType():
            return st.sampled_from(kind.values)
        case inspect.EnumType():
            return st.sampled_from(kind.cls)
        case inspect.UnionType():
            return st.one_of(*map(values_of, kind.types))
        case inspect.VarTupleType():
            return st.lists(values_of(kind.item_type), max_size=2).map(tuple)
        case inspect.ListType():
            return st.lists(values_of(kind.item_type), max_size=2)
        case inspect.TupleType():
            return st.tuples(*map(values_of, kind.item_types))
        case inspect.DictType():
            return st.dictionaries(values_of(kind.key_type), values_of(kind.value_type), max_size=2)
        case inspect.StructType() | inspect.NamedTupleType():
            fields = {field.name: values_of(field.type) for field in kind.fields}
            if kind.cls is Sync:
                fields |= {"mode": st.sampled_from(list(MODES)), "codec": st.sampled_from(list(CODECS))}
            return st.builds(kind.cls, **fields)
    raise NotImplementedError(kind)


STRATEGIES = {kind.__name__: values_of(inspect.type_info(kind)) for kind in MESSAGES}
messages = st.one_of(*STRATEGIES.values())
anything = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=8,
)


def decodes_or_refuses(header, frames=()):
    with contextlib.suppress(Refused):
        message, arrays = WIRE.decode(header, frames)
        assert type(message) in MESSAGES
        assert WIRE.encode(WIRE.decode(WIRE.encode(message))[0]) == WIRE.encode(message)
        assert [array.tobytes() for array in arrays] == list(frames)


@pytest.mark.parametrize("name", STRATEGIES)
@examples(10)
@given(data=st.data())
def test_every_message_survives_the_round_trip(name, data):
    message = data.draw(STRATEGIES[name])
    assert WIRE.decode(WIRE.encode(message)) == (message, [])


@examples(60)
@given(st.lists(st.floats(width=32), max_size=5), st.integers(0, 3))
def test_arrays_arrive_aligned_and_bit_for_bit(values, offset):
    sent = np.array(values, np.float32).tobytes()
    _, [array] = WIRE.decode(WIRE.encode(Greet()), [memoryview(bytes(offset) + sent)[offset:]])
    assert array.flags.aligned and array.tobytes() == sent


@examples(200)
@given(st.sampled_from([b"", PREFIX]), st.binary(max_size=64), st.lists(st.binary(max_size=9), max_size=2))
@example(PREFIX, b"\x94\xa4Pull\x00\x00\xdd\xff\xff\xff\xff", [])  # Claims four billion chunks.
@example(PREFIX, b"\x92\xa5Greet" + b"\x91" * 100_000, [])  # Nested deeper than the stack.
@example(PREFIX, b"\x93\xa6Broken\x00\xa1\xff", [])  # Not UTF-8.
@example(PREFIX, b"\x92\xa5Greet\xc7\x0c\xff" + b"\x7f" * 12, [])  # A timestamp out of range.
def test_arbitrary_bytes(prefix, body, frames):
    decodes_or_refuses(prefix + body, frames)


@examples(200)
@given(messages, st.lists(st.tuples(st.integers(0), st.integers(0, 2), st.binary(max_size=2)), max_size=3))
def test_mutated_messages(message, edits):
    body = bytearray(msgspec.msgpack.encode(message))
    for place, removed, inserted in edits:
        start = place % (len(body) + 1)
        body[start : start + removed] = inserted
    decodes_or_refuses(PREFIX + body)


@examples(150)
@given(st.sampled_from(list(STRATEGIES)), st.lists(anything, max_size=5))
@example("Norm", [0, 0, math.nan])
def test_a_known_name_with_fields_of_any_type(name, fields):
    decodes_or_refuses(PREFIX + msgspec.msgpack.encode([name, *fields]))


@examples(60)
@given(messages, st.integers(0))
def test_a_message_that_is_cut_short_is_refused(message, place):
    header = WIRE.encode(message)
    with pytest.raises(Refused):
        WIRE.decode(header[: place % len(header)])


@pytest.mark.parametrize("place", range(len(PREFIX)))
def test_every_byte_of_the_prefix_counts(place):
    header = bytearray(WIRE.encode(Greet()))
    header[place] ^= 1
    why = "no pscluster message" if place < 3 else "protocol version" if place == 3 else "another job"
    with pytest.raises(Refused, match=why):
        WIRE.decode(bytes(header))
