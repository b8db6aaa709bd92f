"""A16 matmul calls: as case JSON, and as data with a plain NumPy formula."""

import json
from dataclasses import dataclass, replace

import numpy as np
from en_dtypes import hifloat8
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn

from davsim import Descriptor

from . import matmul
from .matmul import cd, tensor

V2, V3, NZ = (f"aclnnWeightQuantBatchMatmul{entry}" for entry in ("V2", "V3", "Nz"))
SCALE, OFFSET, BIAS = "antiquantScale", "antiquantOffsetOptional", "biasOptional"
FP4, E4M3, E8M0, C0_16 = "FLOAT4_E2M1", "FLOAT8_E4M3FN", "FLOAT8_E8M0", "FRACTAL_NZ_C0_16"
HALVES = {"FLOAT16": np.float16, "BF16": bfloat16}


def turned(dtype, rows, columns, **fields):
    return tensor(dtype, rows, columns, strides=[1, rows], **fields)


def fractal(dtype, k, n, **fields):
    c0, tag = (32, "NZ") if dtype in ("INT8", E4M3) else (16, C0_16)
    return tensor(dtype, k, n, format=tag, storage_shape=[cd(n, c0), cd(k, 16), 16, c0]) | fields


def a16_case(op=V2, group=0, m=4, k=128, n=160, scale=None, offset=None, bias=None, **tensors):
    usual = {
        "x": tensor("FLOAT16", m, k),
        "weight": fractal("INT4", k, n, format="NZ") if op == NZ else tensor("INT8", k, n),
        SCALE: scale or tensor("FLOAT16", *((cd(k, group), n) if group else (n,))),
        OFFSET: offset,
        BIAS: bias,
        "y": tensor("FLOAT16", m, n),
    }
    return {
        "id": "mm",
        "op": op,
        "tensors": usual | tensors,
        "attrs": {"antiquantGroupSize": group},
    }


def _view(case, name, shape, strides):
    dtype = case["tensors"][name]["dtype"]
    case["tensors"][name] = tensor(dtype, *json.loads(shape), strides=json.loads(strides))


def _fractal(case, dtype, shape, tag, storage):
    fields = {"format": tag, "storage_shape": json.loads(storage)}
    case["tensors"]["weight"] = tensor(dtype, *json.loads(shape), **fields)


def _pad(case, axis, size):
    weight = case["tensors"]["weight"]
    is_turned = weight.get("strides") == [1, weight["shape"][0]]
    weight["shape"]["KN".index(axis)] = int(size)
    weight["strides"] = [1, weight["shape"][0]] if is_turned else None


def _call(case, op):
    case["op"] = op
    case["attrs"].pop("innerPrecise", None)


_LIST = r"(\[[-\d, ]*\])"
_ACTIONS = {
    **{pattern: act for pattern, act in matmul.ACTIONS.items() if "x2" not in pattern},
    rf"pass (\w+) as {_LIST} with the strides {_LIST}": _view,
    rf"pass weight as row-major (\w+) {_LIST} in (\w+) with the storage {_LIST}": _fractal,
    r"(?:cast weight to|label weight) (\w+)": lambda c, f: c["tensors"]["weight"].update(format=f),
    r"pad ([KN]) to (\d+)": _pad,
    r"call (aclnn\w+)": _call,
}


def fixed(case, hint):
    """The case after each alternative of a hint that edits arguments."""
    return matmul.fixed(case, hint, _ACTIONS)


@dataclass(frozen=True)
class A16Layer:
    """`layout` is "nd", "nd-t", "nz" or "nz-t", where "t" is for a transposed weight."""

    dtype: str
    layout: str
    group: int
    x: np.ndarray
    codes: np.ndarray
    scale: np.ndarray
    offset: np.ndarray | None
    bias: np.ndarray | None

    @classmethod
    def random(cls, dtype, layout, scales, half="FLOAT16", m=5, k=160, n=48, extras="", seed=0):
        """`scales` is "tensor", "channel", "mx" or a group size."""
        rng, h = np.random.default_rng(seed), HALVES[half]
        group = {"tensor": 0, "channel": 0, "mx": 32}.get(scales, scales)
        shape = (cd(k, group), n) if group else (1,) if scales == "tensor" else (n,)
        codes = rng.integers(0, 16 if dtype in ("INT4", FP4) else 256, (k, n), np.uint8)
        if dtype in (E4M3, "HIFLOAT8"):
            codes = codes & 0xBF | 1  # Finite, and of moderate size.
        scale = rng.uniform(0.01, 0.1, shape).astype(h)
        if scales == "mx":
            scale = rng.integers(120, 128, shape, np.uint8)
        offset = rng.uniform(-4, 4, shape).astype(h) if "offset" in extras else None
        is_wide = (dtype, layout[:2], half) == ("INT8", "nz", "BF16")
        bias = rng.normal(size=n).astype(np.float32 if is_wide else h) if "bias" in extras else None
        return cls(
            dtype, layout, group, rng.normal(size=(m, k)).astype(h), codes, scale, offset, bias
        )

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def values(self):
        if self.dtype == "INT4":
            return (self.codes ^ 8).astype(np.float32) - 8
        types = {"INT8": np.int8, FP4: float4_e2m1fn, E4M3: float8_e4m3fn, "HIFLOAT8": hifloat8}
        return self.codes.view(types[self.dtype]).astype(np.float32)

    def per_weight(self, table):
        if table.dtype == np.uint8:
            table = (2.0 ** (table.astype(int) - 127)).astype(self.x.dtype)
        return table.repeat(self.group, axis=0)[: len(self.codes)] if self.group else table

    def weights(self):
        """In 16-bit arithmetic, but for the one kernel that works in FP32."""
        half = self.x.dtype
        is_wide = (self.dtype, self.layout[:2], half) == ("INT8", "nz", bfloat16)
        inner = np.float32 if is_wide else half
        w = self.values.astype(inner)
        if self.offset is not None:
            w = w + self.per_weight(self.offset).astype(inner)
        return (w * self.per_weight(self.scale).astype(inner)).astype(half)

    def result(self, weights=None):
        """The sums in float64, before their rounding."""
        weights = self.weights() if weights is None else weights
        total = self.x.astype(np.float64) @ weights.astype(np.float64)
        return total if self.bias is None else total + self.bias.astype(np.float64)

    def _weight(self, device):
        stored = self.codes.T if self.layout.endswith("-t") else self.codes
        shape, fields = stored.shape, {}
        if self.layout.startswith("nz"):
            c0 = 32 if self.dtype == "INT8" else 16
            stored = np.pad(stored, ((0, -shape[0] % 16), (0, -shape[1] % c0)))
            stored = stored.reshape(-1, 16, stored.shape[1] // c0, c0).transpose(2, 0, 1, 3)
            fields = {"format": "NZ" if c0 == 32 else C0_16, "storage_shape": stored.shape}
        data = stored.ravel()
        if self.dtype in ("INT4", FP4):
            data = data[::2] | data[1::2] << 4
        return filled(device, Descriptor.of(self.dtype, shape, **fields), data)

    def tensors(self, device):
        def table(values):
            dtype = E8M0 if values.dtype == np.uint8 else None
            if self.layout.endswith("-t") and values.ndim == 2:
                return device.tensor(values.T.copy(), dtype).T
            return device.tensor(values, dtype)

        weight = self._weight(device)
        return {
            "x": device.tensor(self.x),
            "weight": weight.T if self.layout.endswith("-t") else weight,
            SCALE: table(self.scale),
            OFFSET: None if self.offset is None else table(self.offset),
            BIAS: None if self.bias is None else device.tensor(self.bias),
        }

    def call(self, device, flat=False, **changed):
        """`flat` states each plain storage with one axis, as PyTorch does."""
        tensors = self.tensors(device) | changed
        y = Descriptor.of(tensors["x"].dtype, (len(self.x), self.codes.shape[1]))
        tensors.setdefault("y", device.empty(y))
        for name, each in tensors.items():
            if flat and each and not each.format.is_nz:
                view = each.descriptor
                tensors[name] = replace(
                    each, descriptor=view.replace(storage_shape=(view.storage_numel,))
                )
        op = NZ if self.layout.startswith("nz") else V2
        return device.call(op, tensors, {"antiquantGroupSize": self.group})


def filled(device, descriptor, data):
    made = device.empty(descriptor)
    made.allocation.host_write(0, np.ascontiguousarray(data).reshape(-1).view(np.uint8))
    return made


def is_rounding_of(found, exact):
    """Whether each 16-bit value is within half a unit in the last place of a float64 one."""
    bits, least = (11, 2.0**-14) if found.dtype == np.float16 else (8, 2.0**-126)
    half_unit = np.ldexp(0.5, np.frexp(np.maximum(np.abs(exact), least))[1] - bits)
    return bool((np.abs(found.astype(np.float64) - exact) <= half_unit * (1 + 1e-9)).all())


FORMS = [
    *(
        (w, layout, s)
        for w in ("INT4", "INT8")
        for layout in ("nd", "nd-t")
        for s in ("tensor", "channel", 64)
    ),
    ("INT4", "nz", "channel"),
    ("INT4", "nz", 96),
    (FP4, "nz", 128),
    *((FP4, layout, "mx") for layout in ("nd", "nd-t", "nz")),
    *(("INT8", layout, "channel") for layout in ("nz", "nz-t")),
    *((w, layout, "channel") for w in (E4M3, "HIFLOAT8") for layout in ("nd", "nd-t")),
]
"""Every mode in every layout that it has."""


def all_extras(dtype):
    return "offset bias" if dtype.startswith("INT") else "bias"
