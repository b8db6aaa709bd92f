"""Faulty outputs, each made by a plain formula that shares nothing with the diagnosis."""

from dataclasses import dataclass, replace
from hashlib import shake_128
from pathlib import Path

import numpy as np

from davsim.compare import Expected, Writers, compare_tensor
from davsim.files import StoredTensor
from davsim.model import Descriptor, DType, Format

CORES = 5
CORE_CHUNK_BYTES = 96


def packed(codes, bits):
    flat = np.ascontiguousarray(codes).reshape(-1)
    if bits != 4:
        return flat.view(np.uint8).copy()
    flat = np.append(flat, flat[:1] * 0) if flat.size % 2 else flat
    return (flat[0::2] | flat[1::2] << 4).astype(np.uint8)


def unpacked(data, bits):
    if bits != 4:
        return data.view(f"u{bits // 8}")
    return np.stack([data & 15, data >> 4], -1).reshape(-1)


def nz(w, c0):
    """`[..., N1, K1, 16, C0]`."""
    *batch, k, n = w.shape
    padded = np.pad(w, [(0, 0)] * len(batch) + [(0, -k % 16), (0, -n % c0)])
    return np.moveaxis(padded.reshape(*batch, -(-k // 16), 16, -(-n // c0), c0), -2, -4)


def noise(label, size):
    return np.frombuffer(shake_128(label.encode()).digest(size), np.uint8)


def stored(array, **fields):
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return StoredTensor(name="a", path=Path("a.bin"), size=data.size, load=lambda: data, **fields)


def writers(offsets):
    core = offsets // CORE_CHUNK_BYTES % CORES
    return Writers(np.full_like(offsets, 7), core, offsets % CORE_CHUNK_BYTES, {7: "TransData"})


@dataclass(frozen=True)
class Weight:
    """The codes `w` as they lie in memory: NZ with width `c0`, or ND when that is None."""

    w: np.ndarray
    dtype: DType
    c0: int | None
    transposed: bool = False
    """Whether the logical tensor is the transpose of `w`."""
    name: str = "out"
    seed: str = "faults"

    @classmethod
    def random(cls, shape, dtype="fp4", c0=32, seed="faults", **fields):
        dtype, count = DType.parse(dtype), int(np.prod(shape))
        codes = unpacked(noise(f"{seed}/weight", dtype.nbytes(count)), dtype.bits)
        return cls(codes[:count].reshape(shape), dtype, c0, seed=seed, **fields)

    def pack(self, codes):
        return packed(codes, self.dtype.bits)

    def lay(self, w):
        return self.pack(nz(w, self.c0) if self.c0 else w)

    @property
    def e(self):
        return self.lay(self.w)

    @property
    def p(self):
        return noise(f"{self.seed}/out", self.e.size)

    @property
    def data(self):
        """The bits of the storage that hold elements."""
        return self.lay(np.full_like(self.w, 2**self.dtype.bits - 1))

    @property
    def descriptor(self):
        tensor = Descriptor.of(self.dtype, self.w.shape)
        if self.c0:
            named = self.c0 != 256 // self.dtype.bits
            tensor = tensor.as_nz(Format.parse(f"C0_{self.c0}" if named else "NZ"))
        return tensor.T if self.transposed else tensor

    def expected(self, **fields):
        e, p = self.e, self.p
        known = {"load": lambda: e, "prior": lambda: p, "writers": writers}
        return Expected(name=self.name, descriptor=self.descriptor, **known | fields)

    def compare(self, actual, **fields):
        return compare_tensor(self.expected(), stored(actual, **fields))

    def holding(self, codes):
        return replace(self, w=codes.reshape(-1)[: self.w.size].reshape(self.w.shape))

    def unwritten_where(self, mask, actual=None):
        return (self.e if actual is None else actual) & ~mask | self.p & mask


def _runs(x, order):
    flat = x.w.reshape(-1).copy()
    whole = flat.size // len(order) * len(order)
    flat[:whole] = flat[:whole].reshape(-1, len(order))[:, order].reshape(-1)
    return x.holding(flat)


def _paired_along_k(x):
    return x.holding(np.stack([x.w[..., 0::2, :], x.w[..., 1::2, :]], -1))


SOURCE_FAULTS = {
    "nibbles-split": lambda x: _runs(x, [j // 2 + 16 * (j % 2) for j in range(32)]),
    "nibbles-interleaved": lambda x: _runs(x, [0, 2, 4, 6, 1, 3, 5, 7]),
    "packed-axis-wrong": _paired_along_k,
}
"""Each gives the weight that a faulty packer would hand to the layout step."""

BYTE_FAULTS = {
    "nibbles-swapped": lambda a: a << 4 | a >> 4,
    "sign-bit-flipped": lambda a: a ^ 0x88,
}


def in_chunks(x, height):
    def chunked(w):
        return np.concatenate(
            [nz(w[k : k + height], x.c0).ravel() for k in range(0, len(w), height)]
        )

    return x.pack(np.concatenate([chunked(w) for w in x.w.reshape(-1, *x.w.shape[-2:])]))


def with_pitch(x, pitch):
    k, n = x.w.shape[-2:]
    if not x.c0:
        return x.pack(np.pad(x.w, [(0, 0)] * (x.w.ndim - 1) + [(0, pitch - n)]))
    strips = nz(x.w, x.c0).reshape(-1, -(-k // 16) * 16, x.c0)[:, :k]
    data = x.pack(np.pad(strips, [(0, 0), (0, pitch - k), (0, 0)]))
    return np.pad(data, (0, max(0, x.e.size - data.size)))


def shifted(x, by, data=None):
    data, a = x.e if data is None else data, x.p.copy()
    a[max(by, 0) : a.size + min(by, 0)] = data[max(-by, 0) : a.size - max(by, 0)]
    return a


def tail_bytes(x, count, actual=None):
    return x.unwritten_where((np.arange(x.e.size) >= x.e.size - count) * np.uint8(255), actual)


def tail_of_axis(x, axis, start):
    lost = np.zeros_like(x.w)
    np.moveaxis(lost, axis, 0)[start:] = 2**x.dtype.bits - 1
    return x.unwritten_where(x.lay(lost))


def without_cores(x, cores, actual=None):
    lost = np.isin(writers(np.arange(x.e.size)).core, cores)
    return x.unwritten_where(lost * np.uint8(255), actual)


def permuted(x, random):
    width = x.dtype.nbytes(16 * x.c0 if x.c0 else x.w.shape[-1])
    return random.permutation(x.e.reshape(-1, width)).reshape(-1)


def _any(random, choices):
    return choices[random.integers(len(choices))]


def _other_width(x, random):
    return _any(random, [c for c in (2, 4, 8, 16, 32, 64) if c != x.c0])


def _wrong_pitch(x, random):
    length = x.w.shape[-2 if x.c0 else -1]
    return with_pitch(x, _any(random, [length, -(-length // 32) * 32, length + 22]))


def _tail(x, random):
    axis = _any(random, [None, -1, -2])
    if axis is None:
        return tail_bytes(x, random.integers(16, x.e.size // 2 + 17))
    return tail_of_axis(x, axis, max(1, (x.w.shape[axis] - 1) // 16 * 16))


NZ_LAYOUT_FAULTS = {
    "nd-not-converted": lambda x, _: x.pack(x.w),
    "converted-twice": lambda x, _: x.holding(nz(x.w, x.c0)).e,
    "blocks-swapped": lambda x, _: x.pack(nz(x.w, x.c0).swapaxes(-3, -4)),
    "wrong-c0": lambda x, random: x.pack(nz(x.w, _other_width(x, random))),
    "fractal-transposed": lambda x, _: x.pack(nz(x.w, x.c0).swapaxes(-1, -2)),
    "source-transposed": lambda x, _: x.lay(x.w.swapaxes(-1, -2)),
    "converted-in-chunks": lambda x, random: in_chunks(x, _any(random, [32, 48, 64])),
    "wrong-pitch": _wrong_pitch,
}
ND_LAYOUT_FAULTS = {
    "nz-not-converted": lambda x, random: x.pack(nz(x.w, _other_width(x, random))),
    "source-transposed": NZ_LAYOUT_FAULTS["source-transposed"],
    "wrong-pitch": _wrong_pitch,
}
ANY_FAULTS = {
    "output-unwritten": lambda x, random: _any(random, [x.p, np.zeros_like(x.p)]),
    "tail-unwritten": _tail,
    "core-share-missing": lambda x, random: without_cores(x, random.choice(CORES, 2)),
    "padding-garbage": lambda x, _: x.unwritten_where(~x.data) if x.c0 else x.e,
    "shifted": lambda x, random: shifted(x, int(_any(random, [-32, -3, 1, 16, 40]))),
    "blocks-permuted": permuted,
    "size-mismatch": lambda x, random: _any(random, [x.e[:-7], np.append(x.e, x.p[:32])]),
}
FOUR_BIT_FAULTS = {
    **{id: lambda x, _, change=change: change(x).e for id, change in SOURCE_FAULTS.items()},
    **{id: lambda x, _, change=change: change(x.e) for id, change in BYTE_FAULTS.items()},
    "nibbles-unpacked": lambda x, random: _any(
        random, [unpacked(x.e, 4), x.holding(unpacked(x.w.ravel(), 4)).e]
    ),
}


def faults_for(x):
    """The injections that make sense for a weight."""
    faults = ANY_FAULTS | (NZ_LAYOUT_FAULTS if x.c0 else ND_LAYOUT_FAULTS)
    faults |= FOUR_BIT_FAULTS if x.dtype.bits == 4 else {}
    if x.w.shape[-2] % 2:
        faults.pop("packed-axis-wrong", None)
    if not x.c0 and x.w.shape[-1] * x.dtype.bits % 8:
        del faults["blocks-permuted"]
    return faults


_FORMS = [
    *[("fp4", 32)] * 4,
    *[("fp4", None), ("fp4", 16), ("int4", 64), ("int4", 8), ("int4", None)],
    *[("int8", 32), ("e4m3", 32), ("hif8", None), ("uint8", 16), ("e8m0", None)],
    *[("fp16", 16), ("bf16", None), ("fp32", 8), ("int32", 4), ("int64", None)],
]


def random_weight(seed):
    random = np.random.default_rng(seed)
    sizes = [_any(random, [random.integers(9, 130), 16 * random.integers(1, 9)]) for _ in "KN"]
    batch = _any(random, [(), (), (), (3,), (2, 2)])
    shape, transposed = (*batch, *map(int, sizes)), random.random() < 0.3
    return Weight.random(
        shape, *_any(random, _FORMS), seed=str(seed), transposed=transposed
    ), random
