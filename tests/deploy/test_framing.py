import pytest
from hypothesis import given
from hypothesis import strategies as st

from pscluster.deploy.framing import LONGEST_LINE, FrameDecoder, frame
from pscluster.deploy.supervise.orders import Order, Pong, SentPiece


@given(st.binary(), st.integers(1, 50))
def test_messages_and_text_come_back_however_the_stream_is_cut(data, step):
    message = SentPiece("name", data + frame(Pong()))
    stream = b"welcome" + frame(message) + b"\xff\r\n\n" + frame(message) + b"bye"
    decoder, pieces = FrameDecoder(Order), [stream[at : at + step] for at in range(0, len(stream), step)]
    found = [item for piece in [*pieces, b""] for item in decoder.feed(piece)]
    assert found == ["welcome", message, "\ufffd", message, "bye"]


def test_a_frame_that_is_cut_short_gives_nothing():
    decoder = FrameDecoder(Order)
    assert decoder.feed(frame(SentPiece("name", b"data"))[:-2]) + decoder.feed(b"") == []


def test_an_endless_line_is_not_hoarded():
    assert FrameDecoder(Order).feed(b"x" * (LONGEST_LINE + 1)) == ["x" * LONGEST_LINE]


def test_a_message_of_another_type_is_refused():
    with pytest.raises(ValueError, match="something else writes"):
        FrameDecoder(Order).feed(frame(Pong()))
