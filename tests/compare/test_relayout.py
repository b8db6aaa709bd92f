import numpy as np
import pytest

from davsim.compare import relayout as module
from davsim.compare.diagnosis.lazy_bytes import Moved, Stored
from davsim.model import Axis, DType, Layout, row_major
from support.injected import noise, unpacked


def some_layout(shape, random):
    rows, columns = shape[-2:]
    kind, offset = random.integers(4), int(random.choice([0, 0, 3, 32]))
    if kind == 0:
        return Layout.nz(shape, int(random.choice([2, 8, 24, 32])), -int(random.integers(1, 3)))
    if kind == 1:
        return Layout.strided(shape, row_major((*shape[:-1], columns + offset)), offset)
    pitch = rows + rows % 2
    if kind == 2:
        return Layout((Axis(shape[0], pitch * columns), Axis(rows, 1), Axis(columns, pitch)))
    return Layout(
        (Axis(shape[0], pitch * columns), Axis(rows, 2 * columns, 2, 1), Axis(columns, 2))
    )


@pytest.mark.parametrize("dtype", [DType.INT4, DType.UINT8, DType.FLOAT16, DType.INT64])
def test_every_element_goes_where_the_index_formula_says(dtype, monkeypatch):
    monkeypatch.setattr(module, "_TILE_ELEMENTS", 512)
    monkeypatch.setattr(module, "_TILE_EDGE", 32)
    random = np.random.default_rng(dtype.bits)
    for _ in range(60):
        shape = (int(random.integers(1, 3)), *map(int, random.choice([1, 7, 16, 40, 64, 96], 2)))
        read, write = some_layout(shape, random), some_layout(shape, random)
        every = np.indices(shape).reshape(3, -1).T
        origins, places = read.elements(every), write.elements(every)
        source = noise("source", dtype.nbytes(int(origins.max()) + 1))
        size = dtype.nbytes(int(places.max()) + 1)
        wanted = unpacked(np.zeros(size, np.uint8), dtype.bits)
        wanted[places] = unpacked(source, dtype.bits)[origins]
        moved = Moved(Stored(source), dtype, ((read, write),), size)
        assert np.array_equal(unpacked(moved.build(), dtype.bits), wanted), (read, write)
        assert np.array_equal(moved.at(np.arange(size)), moved.build())
