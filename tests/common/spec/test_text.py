import pytest
from hypothesis import given
from hypothesis import strategies as st

from pscluster.common.spec.text import NotText, decode_blocks

LINES = st.lists(st.text("aé语😀 ", min_size=1), min_size=1)


@given(
    LINES, st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.data()
)
def test_the_text_does_not_depend_on_where_the_blocks_end(lines, end, encoding, data):
    saved = (end.join(lines) + end + "\x1a").encode(encoding)
    size = data.draw(st.integers(1, len(saved)))
    blocks = [saved[start : start + size] for start in range(0, len(saved), size)]
    assert "".join(decode_blocks(blocks)) == "\n".join(lines) + "\n"


def test_a_mark_outranks_the_stated_encoding():
    assert "".join(decode_blocks(["é".encode("utf-8-sig")], "cp1252")) == "é"


@pytest.mark.parametrize(
    ("saved", "encoding", "message"),
    [
        (b"a\nb\n\xc3", None, "not valid UTF-8 text in line 3"),
        (b"a\r\n\x81", "cp1252", "not valid CP1252 text in line 2"),
        ("ab".encode("utf-16")[:-1], None, "not valid UTF-16LE text in line 1"),
    ],
)
def test_bytes_that_do_not_fit_are_refused(saved, encoding, message):
    with pytest.raises(NotText, match=message):
        list(decode_blocks([saved], encoding))
