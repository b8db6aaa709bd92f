"""`map_blocks` shares its blocks among the cores that are free."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event, get_ident

import pytest

from davsim import map_blocks

LARGE = 1 << 30


def threads_used():
    return len(set(map_blocks(lambda _: get_ident(), range(8), LARGE)))


def test_results_keep_their_order(monkeypatch):
    monkeypatch.setenv("DAVSIM_THREADS", "3")
    assert map_blocks(str, range(8), LARGE) == list("01234567")
    assert map_blocks(str, [], LARGE) == []


def test_a_core_is_taken_until_its_block_ends_in_any_way(monkeypatch):
    monkeypatch.setenv("DAVSIM_THREADS", "2")
    started, may_end = Event(), Event()

    def block(_):
        started.set()
        may_end.wait(60)
        raise KeyError

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(map_blocks, block, [0], LARGE)
        started.wait(60)
        beside_it = threads_used()
        may_end.set()
        with pytest.raises(KeyError):
            other.result()
        assert (beside_it, threads_used()) == (1, 2)
