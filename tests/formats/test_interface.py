import pytest

from tests.formats.interface import present, released


def test_every_released_name_is_still_there():
    pytest.importorskip("torch")
    assert "ps-launch --hosts" in released()
    assert sorted(released() - present()) == []
