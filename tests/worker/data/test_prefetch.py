import threading

import pytest

from pscluster.worker.data.prefetch import Prefetcher


def test_announced_keys_are_loaded_ahead_and_once():
    loaded, reached = [], threading.Event()

    def load(key):
        loaded.append(key)
        if key == 2:
            reached.set()
        return key * 10

    prefetcher = Prefetcher(load)
    assert prefetcher.get(0, [1, 2]) == 0
    assert reached.wait(30)
    assert [prefetcher.get(1, [2]), prefetcher.get(2, []), prefetcher.get(2, [])] == [10, 20, 20]
    assert loaded == [0, 1, 2, 2]


def test_stale_work_is_dropped():
    loaded, busy, go_on = [], threading.Event(), threading.Event()

    def load(key):
        loaded.append(key)
        if key == "slow":
            busy.set()
            go_on.wait(30)
        return key

    prefetcher = Prefetcher(load)
    prefetcher.get("first", ["slow", "stale"])
    assert busy.wait(30)
    prefetcher._pending["stale"].add_done_callback(lambda _: go_on.set())
    assert prefetcher.get("other", []) == "other"
    assert loaded == ["first", "slow", "other"]


def test_an_error_surfaces_when_its_key_is_asked_for():
    prefetcher = Prefetcher(lambda key: 6 // key)
    assert prefetcher.get(1, [0, 2]) == 6
    with pytest.raises(ZeroDivisionError):
        prefetcher.get(0, [2])
    assert prefetcher.get(2, []) == 3
