import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from davsim import NEVER_WRITTEN, Fault, InputError, Ranges
from davsim.model import GlobalMemory
from davsim.model.ranges import ChangingRanges

masks = st.lists(st.booleans(), min_size=24, max_size=24).map(np.array)


@given(masks, masks, st.integers(0, 24), st.integers(0, 24))
def test_ranges_behave_like_a_mask(mask, other, a, b):
    start, stop = sorted((a, b))
    ranges = Ranges.from_mask(mask)
    assert ranges.size == mask.sum()
    assert ranges.mask(24).tolist() == ranges.contains(np.arange(24)).tolist() == mask.tolist()
    assert Ranges.from_runs(ranges.runs()) == ranges
    assert ranges.within(start, stop) == Ranges.from_mask(mask[start:stop])
    mask[start:stop] = other[start:stop]
    assert ranges.spliced(start, stop, Ranges.from_mask(other[start:stop])) == Ranges.from_mask(
        mask
    )


@pytest.mark.parametrize("order", [np.sort, lambda at: np.sort(at)[::-1], np.asarray])
def test_changing_ranges_behave_like_a_mask_over_many_pages(order):
    rng, size = np.random.default_rng(0), 6000
    ranges, mask = ChangingRanges(), np.zeros(size, bool)
    for step, start in enumerate(order(rng.integers(0, size, 1500)).tolist()):
        stop = min(size, start + int(rng.integers(0, 900 if step % 100 == 99 else 6)))
        mask[start:stop] = rng.random(stop - start) < 0.5
        ranges.splice(start, stop, Ranges.from_mask(mask[start:stop]))
        low, high = sorted(rng.integers(0, size, 2).tolist())
        assert ranges.within(low, high) == Ranges.from_mask(mask[low:high])
    assert len(ranges.within(0, size).edges) > 1000
    assert ranges.within(0, size) == Ranges.from_mask(mask)


def test_even_gaps_are_one_run():
    assert Ranges.from_mask(np.arange(1000) % 10 >= 7).runs() == [(7, 3, 100, 10)]


@pytest.mark.parametrize("run", [(0, 1, 10**12, 2), (0, 4, 2, 2), (-4, 2, 1, 0), (0, 2**70, 1, 0)])
def test_runs_from_a_file_are_checked(run):
    with pytest.raises(InputError, match="never-written ranges"):
        Ranges.from_runs([run])


def test_fresh_memory_reads_as_the_pattern_until_written():
    block = GlobalMemory(1024).allocate(6)
    block.host_write(2, np.array([1, 2], np.uint8))
    assert block.read(0, 6).tolist() == [NEVER_WRITTEN] * 2 + [1, 2] + [NEVER_WRITTEN] * 2
    assert list(block.unwritten) == [(0, 2), (4, 6)]
    assert not block.read(0, 6).flags.writeable


def test_the_pattern_is_filled_in_once_and_the_bytes_stay_never_written():
    block = GlobalMemory(1024).allocate(4)
    block.read(0, 2)
    block.check(0, 4)[:] = 1  # Behind the allocation's back, to see what a read fills in.
    assert block.read(0, 4).tolist() == [1, 1, NEVER_WRITTEN, NEVER_WRITTEN]
    assert block.is_blank(0, 4) and block.blank == block.unwritten == Ranges.span(0, 4)


def test_host_writes_are_taken_once():
    block = GlobalMemory(1024).allocate(8)
    before = block.unwritten
    block.host_view(2, 6)
    assert list(block.take_host_writes(4, 8)) == [(0, 2)]
    assert (list(block.host_written), list(block.unwritten_in(1, 7))) == (
        [(2, 4)],
        [(0, 1), (5, 6)],
    )
    assert before == Ranges.span(0, 8)


def test_faults_name_the_range():
    memory = GlobalMemory(1024)
    block = memory.allocate(8)
    with pytest.raises(Fault, match=r"a kernel accesses bytes \[4, 9\) .* has only 8 bytes"):
        block.read(4, 9, "a kernel")
    memory.free(block)
    with pytest.raises(Fault, match="was freed"):
        block.read(0, 1)
    with pytest.raises(Fault, match="freed twice"):
        memory.free(block)


def test_capacity_comes_back_when_memory_is_freed_or_forgotten():
    memory = GlobalMemory(128)
    first, second = memory.allocate(33), memory.allocate(64)
    with pytest.raises(InputError, match="1 bytes wanted, and 0 of 128 are left"):
        memory.allocate(1)
    memory.free(first)
    assert memory.used == 64
    del first, second
    assert memory.used == 0
    assert memory.allocate(128).address % 64 == 0


def test_a_pool_larger_than_this_machine_is_usable():
    pool = GlobalMemory(128 << 30).allocate(120 << 30)
    pool.host_write(100 << 30, np.array([7], np.uint8))
    assert pool.read(100 << 30, (100 << 30) + 2).tolist() == [7, NEVER_WRITTEN]


def test_a_buffer_is_reused_only_when_nobody_can_see_it():
    memory, size = GlobalMemory(1 << 30), 8 << 20
    first = memory.allocate(size)
    first.host_view(0, size)[:] = 1
    held = first.read(0, size)[:4].view(np.int8)
    place = held.ctypes.data
    memory.free(first)
    second = memory.allocate(size)
    second.host_view(0, size)[:] = 2
    assert held.tolist() == [1] * 4
    del held
    reused = memory.allocate(size).read(0, size)
    assert (reused.ctypes.data, np.unique(reused).tolist()) == (place, [NEVER_WRITTEN])
