"""Grouped matmuls for the tests: as case JSON, as plain arrays, and a reader of fixes."""

import copy
import json
import re
from dataclasses import dataclass, replace

import numpy as np
from ml_dtypes import float8_e4m3fn

from davsim import Descriptor
from davsim_ops.grouped_matmul import grouped_matmul
from davsim_ops.weight_quant_preprocess import preprocess
from support.layer import FP4 as FP4_VALUES
from support.layer import HALVES
from support.matmul import C0_32, cd, tensor

NZ, V5 = "aclnnGroupedMatmulWeightNz", "aclnnGroupedMatmulV5"
FP4, E4M3, E8M0 = "FLOAT4_E2M1", "FLOAT8_E4M3FN", "FLOAT8_E8M0"
SCALE, X_SCALE = "antiquantScaleOptional", "perTokenScaleOptional"
BIAS, GROUP_LIST = "biasOptional", "groupListOptional"


def weight_of(k=128, n=64, *stack):
    strides = [k * n] * len(stack) + [1, k]
    storage = [*stack, cd(k, 32), cd(n, 16), 16, 32]
    return tensor(FP4, *stack, k, n, strides=strides, format=C0_32, storage_shape=storage)


def scale_of(k=128, n=64, *stack):
    pairs = cd(k, 64)
    strides = [2 * pairs * n] * len(stack) + [2, 2 * pairs, 1]
    return tensor(E8M0, *stack, pairs, n, 2, strides=strides)


def list_of(*values):
    return tensor("INT64", len(values), hex=np.array(values, "<i8").tobytes().hex())


def grouped_case(m=6, k=128, n=64, counts=(2, 0, 4), listed=False, op=NZ, attrs=(), **tensors):
    stack, items = ((), len(counts)) if listed else ((len(counts),), 1)
    usual = {
        "x": [tensor(E4M3, m, k)],
        "weight": [weight_of(k, n, *stack)] * items,
        SCALE: [scale_of(k, n, *stack)] * items,
        X_SCALE: [tensor(E8M0, m, cd(k, 64), 2)],
        GROUP_LIST: list_of(*counts),
        "out": [tensor("BF16", m, n)],
    }
    return {"op": op, "tensors": usual | tensors, "attrs": {"groupListType": 1, **dict(attrs)}}


@dataclass(frozen=True)
class Moe:
    """One layer of experts as plain arrays."""

    x: np.ndarray
    x_scales: np.ndarray  # [M, K / 32]
    codes: np.ndarray  # [E, N, K]
    scales: np.ndarray  # [E, N, K / 32]
    bias: np.ndarray | None
    counts: tuple
    dtype: str

    @classmethod
    def random(cls, counts=(3, 0, 1, 4), m=None, k=128, n=64, bias=True, dtype="BF16", seed=0):
        data, m, e = np.random.default_rng(seed), m or sum(counts), len(counts)
        return cls(
            x=data.normal(size=(m, k)).astype(float8_e4m3fn),
            x_scales=data.integers(124, 130, (m, 2 * cd(k, 64)), np.uint8),
            codes=data.integers(0, 16, (e, n, k), np.uint8),
            scales=data.integers(122, 128, (e, n, 2 * cd(k, 64)), np.uint8),
            bias=(8 * data.normal(size=(e, n))).astype(HALVES[dtype]) if bias else None,
            counts=tuple(counts),
            dtype=dtype,
        )

    def but(self, **fields):
        return replace(self, **fields)

    def formula(self, experts=None):
        """The rows that the groups cover. `experts` may name another expert for each row."""
        if experts is None:
            experts = np.repeat(np.arange(len(self.counts)), self.counts)
        x = self.x.astype(np.float64) * 2.0 ** (self.x_scales - 127.0).repeat(32, 1)
        weights = FP4_VALUES[self.codes] * 2.0 ** (self.scales - 127.0).repeat(32, 2)
        total = np.einsum("mk,mnk->mn", x[: len(experts)], weights[experts])
        if self.bias is not None:
            total += self.bias[experts].astype(np.float64)
        return total.astype(HALVES[self.dtype])

    def prepared(self, device, expert=slice(None)):
        """The outputs of the preprocessor for the stack, or for one expert."""
        codes, scales = self.codes[expert], self.scales[expert]
        weight = device.tensor(codes[..., 0::2] | codes[..., 1::2] << 4, FP4, codes.shape).T
        paired = scales.reshape(*scales.shape[:-1], -1, 2)
        view = paired.swapaxes(-2, -3)
        scale = device.tensor(paired.ravel(), E8M0, view.shape, strides=view.strides)
        return preprocess(weight, scale, x_dtype=E4M3, nd_mx_scale=codes.ndim == 2)

    def operands(self, device, listed=False):
        experts = range(len(self.counts)) if listed else [slice(None)]
        made = [self.prepared(device, each) for each in experts]
        found = {"weight": [e.weight for e in made], "weight_scale": [e.scale for e in made]}
        if self.bias is not None:
            found["bias"] = [device.tensor(self.bias[each]) for each in experts]
        return found

    def call(self, device, listed=False, totals=False, **changed):
        values = np.cumsum(self.counts) if totals else np.array(self.counts)
        arguments = {
            "x": device.tensor(self.x),
            "x_scale": device.tensor(self.x_scales.ravel(), E8M0, self.paired_x_shape),
            "group_list": device.tensor(values.astype(np.int64)),
            "group_list_type": int(not totals),
            "out_dtype": self.dtype,
        }
        if "weight" not in changed:
            arguments |= self.operands(device, listed)
        return grouped_matmul(**arguments | changed)

    @property
    def paired_x_shape(self):
        return len(self.x), self.x_scales.shape[1] // 2, 2

    def strided_out(self, device):
        m, n = len(self.x), self.codes.shape[1]
        view = Descriptor.of(self.dtype, (m, n), (n + 16, 1), storage_shape=(m, n + 16))
        return device.empty(view)


def _slot(case, name):
    """The container and the key of a tensor, which need not exist yet."""
    parameter, _, place = name.rstrip("]").partition("[")
    if not place:
        return case["tensors"], name
    case["tensors"][parameter] = list(case["tensors"].get(parameter) or [None])
    return case["tensors"][parameter], int(place)


def _set(case, name, **fields):
    holder, key = _slot(case, name)
    holder[key] = holder[key] | fields
    holder[key].pop("hex", None)


def _replace(case, name, dtype, shape, strides, format, storage):
    holder, key = _slot(case, name)
    fields = {"strides": strides, "storage_shape": storage}
    lists = {field: json.loads(text) for field, text in fields.items() if text}
    holder[key] = tensor(dtype, *json.loads(shape), format=format or "ND", **lists)


def _resize(case, name, length):
    case["tensors"][name] = (case["tensors"][name] * int(length))[: int(length)]


def _call(case, op):
    case["op"] = op


_LIST, _NAME = r"(\[[-\d, ]*\])", r"(\w+(?:\[\d+\])?)"
_DESCRIPTOR = rf"([A-Z]\w+) {_LIST}(?: strides {_LIST})?(?: ([A-Z]\w+))?(?: storage {_LIST})?"
_ACTIONS = {
    r"pass null for (\w+)": lambda c, name: c["tensors"].pop(name),
    rf"pass {_NAME} as {_DESCRIPTOR}": _replace,
    rf"view {_NAME} as {_LIST}": lambda c, n, s: _set(c, n, shape=json.loads(s), strides=None),
    rf"pass {_NAME} in ND": lambda c, name: _set(c, name, format="ND"),
    r"set (\w+) to (\d+|\[\])": lambda c, name, value: c["attrs"].update({name: json.loads(value)}),
    rf"make {_NAME} ([A-Z]\w+)": lambda c, name, dtype: _set(c, name, dtype=dtype),
    rf"give {_NAME} the storage {_LIST}": lambda c, n, s: _set(c, n, storage_shape=json.loads(s)),
    rf"give {_NAME} the offset 0": lambda c, name: _set(c, name, offset=0),
    r"give (\w+) the length (\d+)": _resize,
    r"call (aclnn\w+)": _call,
}


def fixed(case, hint):
    """The case after each alternative of a hint that edits arguments."""
    for alternative in hint.split("; likely cause")[0].split(", or "):
        edited, acted = copy.deepcopy(case), False
        for pattern, act in _ACTIONS.items():
            for match in re.finditer(pattern, alternative):
                act(edited, *match.groups())
                acted = True
        if acted:
            yield edited
