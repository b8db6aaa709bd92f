"""One A8W4 layer as plain arrays: its formula in NumPy, and the same call on a device."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn

import davsim
from davsim import Descriptor, Expected
from davsim.compare import compare_tensor
from support.formulas import packed, tcg_nz
from support.injected import stored
from support.matmul import C0_32, NZ, V5, cd

FP4 = np.arange(16, dtype=np.uint8).view(float4_e2m1fn).astype(np.float64)
HALVES = {"FLOAT16": np.float16, "BF16": bfloat16}
FORMS = {"tcg-nz": (NZ, False), "tcg-nd": (V5, False), "mx-nz": (NZ, True), "mx-nd": (V5, True)}


def requantised(weights, scales, half):
    with np.errstate(all="ignore"):
        product = (weights * scales.astype(np.float64)).astype(np.float32).astype(half)
        return product.astype(np.float32).astype(float8_e4m3fn).astype(np.float64)


@dataclass(frozen=True)
class Layer:
    """`codes` is [K, N] and `scales` [groups, N], whatever the storage. MX scales are codes."""

    op: str
    dtype: str
    x: np.ndarray
    codes: np.ndarray
    scales: np.ndarray
    factors: np.ndarray | None = None
    x_scales: np.ndarray | None = None
    bias: np.ndarray | None = None

    @classmethod
    def random(cls, form="tcg-nz", m=4, k=192, n=72, dtype="BF16", seed=0):
        (op, mx), rng, half = FORMS[form], np.random.default_rng(seed), HALVES[dtype]
        x = rng.normal(size=(m, k)).astype(float8_e4m3fn)
        codes = rng.integers(0, 16, (k, n), np.uint8)
        if not mx:
            scales = rng.uniform(0.01, 2, (k // 32, n)).astype(half)
            return cls(op, dtype, x, codes, scales, np.float32(rng.integers(8, 56, (1, n)) / 64))
        groups = 2 * cd(k, 64)
        scales, x_scales = (rng.integers(123, 129, s, np.uint8) for s in ((groups, n), (m, groups)))
        bias = rng.normal(0, 8, (1, n)).astype(half)
        return cls(op, dtype, x, codes, scales, x_scales=x_scales, bias=bias)

    def but(self, **fields):
        return replace(self, **fields)

    @property
    def mx(self):
        return self.x_scales is not None

    @property
    def half(self):
        return HALVES[self.dtype]

    @property
    def operands(self):
        """What is multiplied, in float64: x [M, K] and the weight [K, N]."""
        x, k = self.x.astype(np.float64), len(self.codes)
        scales = self.scales.repeat(32, 0)[:k]
        if not self.mx:
            return x, requantised(FP4[self.codes], scales, self.half)
        x_scales = self.x_scales.repeat(32, 1)[:, :k]
        return x * 2.0 ** (x_scales - 127.0), FP4[self.codes] * 2.0 ** (scales - 127.0)

    def finish(self, sums):
        """Apply yScale or the bias, in the precision of the sums."""
        if self.factors is not None:
            return sums * self.factors.astype(sums.dtype)
        return sums if self.bias is None else sums + self.bias.astype(sums.dtype)

    @property
    def exact(self):
        return self.finish(np.matmul(*self.operands))

    @property
    def on_a_card(self):
        """The result of an FP32 product."""
        x, w = (each.astype(np.float32) for each in self.operands)
        return self.finish(x @ w)

    @cached_property
    def weight_bytes(self):
        if self.op == V5:
            return packed(self.codes.T)
        return tcg_nz(self.codes.T if self.mx else self.codes)

    def arguments(self, device, flat=False):
        """The call's tensors. `flat` gives ND ones a one-dimensional storage, as torch_npu does."""

        def upload(dtype, array, shape=None):
            shape = shape or array.shape
            storage = (np.prod(shape),) if flat else shape
            data = np.ascontiguousarray(array).view(np.uint8).ravel()
            return device.upload(Descriptor.of(dtype, shape, storage_shape=storage), data)

        (k, n), m, k_major = self.codes.shape, len(self.x), self.op == NZ and not self.mx
        stored_as = (k, n) if k_major else (n, k)
        tensors = {"x1": upload("e4m3", self.x)}
        if self.op == NZ:
            fractal = Descriptor.of("fp4", stored_as).as_nz(davsim.Format.parse(C0_32))
            tensors["x2"] = device.upload(fractal, self.weight_bytes)
        else:
            tensors["x2"] = upload("fp4", self.weight_bytes, stored_as)
        if self.mx:
            tensors["x1Scale"] = upload("e8m0", self.x_scales.reshape(m, -1, 2))
            tensors["x2Scale"] = upload("e8m0", self.scales.T.reshape(n, -1, 2))
        else:
            tensors["x2Scale"] = upload(self.dtype, self.scales if k_major else self.scales.T)
            words = self.factors.view(np.uint32).astype(np.uint64) | np.uint64(1 << 46)
            tensors["yScale"] = upload("INT64" if flat else "UINT64", words)
        if self.bias is not None:
            tensors["bias"] = upload(self.dtype, self.bias)
        out = Descriptor.of(self.dtype, (m, n), storage_shape=(m * n,) if flat else None)
        return tensors | {"out": out}

    def call(self, device, flat=False, **changed):
        attrs = {"groupSize": 32, "transposeX2": self.op == V5 or self.mx}
        return device.attempt(self.op, self.arguments(device, flat) | changed, attrs)

    @cached_property
    def expected(self):
        return expected_of(self.call(davsim.Device()))

    def compare(self, values, picture=False, **fields):
        """Round some values to the output's dtype, and compare them with davsim's result."""
        with np.errstate(over="ignore"):
            found = stored(np.asarray(values).astype(self.half))
        return compare_tensor(replace(self.expected, **fields), found, picture=picture)


def expected_of(outcome):
    """The output of a matmul with dense inputs, with its bound."""
    kernel, out = outcome.plan.launches[0], outcome.outputs["out"]
    inputs = [outcome.tensors[each.tensor].raw()[each.start : each.stop] for each in kernel.inputs]
    return Expected(
        name="out",
        descriptor=out.descriptor,
        load=out.raw,
        unwritten=out.unwritten,
        exact=False,
        bound=lambda: kernel.error_bound(inputs),
    )


def overwrite_outputs(folder, values, pattern="*QuantMatmul*"):
    """Put an array at the start of the output of each dumped file whose name fits."""
    for path in folder.rglob(pattern):
        last = davsim.open_file(path).tensors[-1]
        if last.role == "output":
            with path.open("r+b") as file:
                file.seek(-last.size, 2)
                file.write(np.ascontiguousarray(values).tobytes())
