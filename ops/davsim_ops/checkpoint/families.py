"""Finds the weights among a checkpoint's tensors. A new naming is one row of `FAMILIES`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from davsim import DType, Finding, Shape, StoredTensor, ceil_div, natural_key
from davsim_ops.quant.causes import group_causes
from davsim_ops.quant.operands import CONTAINERS, GROUP, HALVES

from .headers import Headers
from .settings import Settings, finding, matches

FP4, E8M0 = DType.FLOAT4_E2M1, DType.FLOAT8_E8M0
FLOAT = "float"


class Family(NamedTuple):
    """How a writer names a packed weight and its scale. `*` is the part that they share."""

    name: str
    weight: str
    scale: str
    containers: tuple[DType, ...] = (DType.UINT8, FP4)
    scales: tuple[DType, ...] = (DType.UINT8, E8M0)
    certain: bool = True
    """No other kind of weight has such a name, so one without its scale is an error."""

    def scale_of(self, name: str) -> str | None:
        before, after = self.weight.split("*")
        if not (name.startswith(before) and name[len(before) :].endswith(after)):
            return None
        return self.scale.replace("*", name[len(before) : len(name) - len(after)])


FAMILIES = (
    Family("msmodelslim", "*weight", "*weight_scale", certain=False),
    Family("compressed-tensors", "*weight_packed", "*weight_scale"),
    Family("gpt-oss", "*_blocks", "*_scales"),
    Family("gpt-oss", "*.blocks", "*.scales"),
    Family("deepseek-v4", "*weight", "*scale", (DType.INT8, DType.UINT8, FP4), certain=False),
)
_ANY_CONTAINER = (DType.UINT8, DType.INT8, DType.INT32, FP4)
_NVFP4_SCALE = DType.FLOAT8_E4M3FN
_MX_DESCRIPTION = "W4A8_MXFP"
_FLOATS = (*HALVES, DType.FLOAT, DType.DOUBLE)
_CONV1D_MODELS = ("gpt2", "openai-gpt")
"""Their `c_*` layers are stored [K, N]."""

_NO_MATMUL = {
    "an embedding": re.compile(
        r"(^|[._])(embed(?!_out)|embeddings?|emb|wte|wpe|relative_attention_bias)(_\w+)?"
        r"(\.weight)?$|^shared\.weight$"
    ),
    "a router": re.compile(r"(^|\.)(gate|gate\.wg|router(\.\w+)?|shared_expert_gate)(\.weight)?$"),
    "a bias, a scale or a state": re.compile(
        r"(bias|scales?|scale_inv|offset|zero_point|A_log|norm\.weight)$"
    ),
}


@dataclass(frozen=True, kw_only=True)
class Weight:
    """A matrix [K, N] or a stack of them, stored with K last unless `stored_kn`."""

    family: str
    data: StoredTensor
    scale: StoredTensor | None = None
    """None for a float weight."""
    k: int
    n: int
    experts: int | None = None
    stored_kn: bool = False
    violations: tuple[Finding, ...] = ()
    error: str | None = None

    @property
    def name(self) -> str:
        return self.data.name

    @property
    def shape(self) -> Shape:
        return (self.k, self.n) if self.experts is None else (self.experts, self.k, self.n)

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return (self.data, self.scale) if self.scale else (self.data,)

    @property
    def scale_dtype(self) -> DType | None:
        """What the stored scale means, where a flow can take it."""
        if self.family == FLOAT:
            return None
        return self.scale.dtype if self.scale and self.scale.dtype in HALVES else E8M0


class LeftOut(msgspec.Struct, frozen=True):
    """A tensor of a checkpoint that is not taken for a weight, and why."""

    name: str
    left_out: str
    """Why."""


def find_weights(headers: Headers, settings: Settings) -> tuple[list[Weight], list[LeftOut]]:
    """Each tensor is a weight, a weight's scale, or left out. Layer 2 comes before layer 10."""
    finder = _Finder(headers, settings)
    found = {name: finder.classify(tensor) for name, tensor in headers.tensors.items()}
    for weight in list(found.values()):
        if isinstance(weight, Weight) and weight.scale:
            found.pop(weight.scale.name, None)
    weights, left_out = [], []
    for name in sorted(found, key=natural_key):
        if isinstance(each := found[name], str):
            left_out.append(LeftOut(name, each))
        elif reason := _unwanted(each, settings):
            left_out += [LeftOut(tensor.name, reason) for tensor in each.tensors]
        else:
            weights.append(each)
    return weights, left_out


def _unwanted(weight: Weight, settings: Settings) -> str | None:
    if settings.only and not matches(weight.name, settings.only):
        return "not named by --only"
    if matches(weight.name, settings.skip):
        return "named by --skip"
    if settings.flow == "mx" and weight.scale_dtype is not E8M0:
        return "no MX scale, for --flow mx"
    return None


class _Finder:
    def __init__(self, headers: Headers, settings: Settings) -> None:
        self.headers = headers
        scales = (DType.UINT8, E8M0, *HALVES)
        sides = (pattern.split("=") for pattern in settings.patterns)
        own = [Family("pattern", weight, scale, _ANY_CONTAINER, scales) for weight, scale in sides]
        self.families = (*own, *FAMILIES)
        self.description = headers.json("quant_model_description.json")
        config = headers.json("config.json")
        conv1d = config.get("model_type") in _CONV1D_MODELS
        self.stored_kn = (*settings.stored_kn, *["c_*", "q_attn"] * conv1d)
        self.nvfp4 = _format_in(config).startswith("nvfp4")

    def classify(self, tensor: StoredTensor) -> Weight | str:
        """A weight, or why the tensor is none."""
        name, shape = tensor.name, tensor.shape or ()
        if len(shape) < 2:
            return f"of rank {len(shape)}"
        if 0 in shape:
            return "empty"
        for reason, pattern in _NO_MATMUL.items():
            if pattern.search(name):
                return reason
        if tensor.dtype not in _FLOATS:
            return self._packed(tensor)
        if len(shape) > 2:
            return f"a float tensor of rank {len(shape)}"
        stored_kn = matches(name, self.stored_kn)
        k, n = shape if stored_kn else shape[::-1]
        return Weight(family=FLOAT, data=tensor, k=k, n=n, stored_kn=stored_kn)

    def _packed(self, tensor: StoredTensor) -> Weight | str:
        described = self.description.get(tensor.name)
        if described not in (None, _MX_DESCRIPTION):
            return f"quantised as {described!s:.40}"
        named = [
            (family, self.headers.tensors.get(scale_name))
            for family in self.families
            if tensor.dtype in family.containers and (scale_name := family.scale_of(tensor.name))
        ]
        for family, scale in sorted(named, key=lambda each: each[1] is None):
            if scale is None and not (family.certain or described or self.headers.damaged):
                continue
            # FP8 scales beside packed bytes are NVFP4. Any others belong to integer weights.
            if scale and not family.certain and scale.dtype not in (*family.scales, _NVFP4_SCALE):
                continue
            return self._weight(family, tensor, scale)
        return f"{tensor.dtype or 'an unknown dtype'}, in no known FP4 naming"

    def _weight(
        self, family: Family, data: StoredTensor, scale: StoredTensor | None
    ) -> Weight | str:
        *outer, k = data.shape or ()
        k *= CONTAINERS.get(data.dtype or FP4, 1)
        in_blocks = len(outer) > (len(scale.shape or ()) - 1 if scale else 2)
        if in_blocks and k == GROUP and len(outer) > 1:
            k *= outer.pop()
        if len(outer) > 2:
            return f"a packed tensor of rank {len(outer) + 1}"
        lost = f"its scale {family.scale_of(data.name)} is in no file that could be read"
        return Weight(
            family=family.name,
            data=data,
            scale=scale,
            k=k,
            n=outer[-1],
            experts=outer[0] if len(outer) == 2 else None,
            violations=tuple(self._scale_violations(family, scale, outer, k)) if scale else (),
            error=None if scale else lost,
        )

    def _scale_violations(
        self, family: Family, scale: StoredTensor, outer: list[int], k: int
    ) -> Iterator[Finding]:
        shape, needed = list(scale.shape or ()), [*outer, ceil_div(k, GROUP)]
        if scale.dtype is _NVFP4_SCALE or self.nvfp4:
            yield finding(
                "nvfp4-unsupported",
                "the weight is NVFP4 (nvfp4-pack-quantized), whose FP8 scales no flow takes",
                "quantise the model again as MXFP4",
            )
        elif scale.dtype not in family.scales:
            yield finding(
                "scale-dtype-wrong",
                f"the scale is {scale.dtype}, and must be {' or '.join(family.scales)}",
                "name FP4 weights that have FLOAT16 or BF16 scales with --pattern",
            )
        elif shape != needed:
            causes = group_causes(k, shape[-1], 1, ()) if shape[:-1] == outer else ()
            rule, hint, _ = next(iter(causes), ("stored-scale-shape", None, ()))
            message = f"the scale is {shape}, and K = {k} in groups of {GROUP} needs {needed}"
            yield finding(rule, message, hint)


def _format_in(config: Mapping[str, object]) -> str:
    quantization = config.get("quantization_config")
    return str(quantization.get("format")) if isinstance(quantization, dict) else ""
