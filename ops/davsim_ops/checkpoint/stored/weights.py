"""Decides of each tensor whether it is a weight, and in which scheme."""

import re
from functools import lru_cache

import msgspec

from davsim import DType, Finding, Shape, StoredTensor, ceil_div
from davsim_ops.quant.operands import CONTAINERS, GROUP, HALVES
from davsim_ops.quant_batch_matmul_v4.modes import MX_A4W4, MX_A8W8

from ..settings import Settings, finding, matches
from .families import (
    E4M3,
    E8M0,
    FAMILIES,
    FLOAT,
    FP4,
    FP8,
    MX_SCALES,
    MXFP8_FAMILIES,
    PATTERN,
    Family,
    pattern_family,
    scale_violation,
)
from .headers import Headers
from .layers import GATE_UP, ending_of, layer_named

_UNQUANTISED, _MXFP8 = "FLOAT", "W8A8_MXFP8"
_MODES = {"W4A8_MXFP": None, "W4A4_MXFP4": MX_A4W4.name, _MXFP8: MX_A8W8.name}
"""The labels that are modelled, each with its `Weight.mode`."""
_MX_METHODS = ("", "ascend", "compressed-tensors", "fp8", "modelopt", "mxfp4", "mxfp8")
"""The values of `quant_method` under which bytes with E8M0 scales are MX as we know it."""
_FLOATS = (*HALVES, DType.FLOAT, DType.DOUBLE)
_CONV1D_MODELS = ("gpt2", "openai-gpt")
"""Their `c_*` layers are stored [K, N]."""

_COMPANION = "a bias, a scale or a state"
_PARAMETER, _ROUTER = "a plain parameter", "a router"
_NO_MATMUL = {
    "an embedding": re.compile(
        r"(^|[._])(embed(?!_out)|embeddings?|emb|wte|wpe|relative_attention_bias)(_\w+)?"
        r"(\.weight)?$|^shared\.weight$"
    ),
    _ROUTER: re.compile(r"(^|\.)(gate|gate\.wg|router(\.\w+)?|shared_expert_gate)(\.weight)?$"),
    _COMPANION: re.compile(
        r"(bias|scales?|scale_(inv|2)|offset|_second|zero_point|zeros|absmax|A_log|norm\.weight)$"
    ),
    "a table of indexes": re.compile(r"(_ids|_idx|index|mask|tid2eid)$"),
}
_EXPERT_STACK = re.compile(r"expert|moe|mlp[12]_weight|(gate|up|down)_proj|\bw(1|2|3|13)(\b|_)")
"""The float tensors of rank 3 that are weights. The others are convolutions."""
_JOINED_EXPERTS = re.compile(r"experts\.mlp\.(w1|v1|w2)$")
"""DBRX keeps all experts of a layer in one matrix."""

_NVFP4, _DUALSCALE = "NVFP4", "W4A4_MXFP4_DUALSCALE"
_FURTHER_TENSORS = {
    "weight_dual_scale": _DUALSCALE,
    "left_trans": "FLATQUANT",
    "right_trans": "FLATQUANT",
    "weight_global_scale": _NVFP4,
    "weight_scale_2": _NVFP4,
}
"""A layer that has one of these is in that scheme, however like MX its weight looks."""


class Weight(msgspec.Struct, frozen=True, kw_only=True):
    """A matrix [K, N] or a stack of them, stored with K last unless `stored_kn`."""

    family: str
    data: StoredTensor
    scale: StoredTensor | None = None
    """None for a float weight."""
    k: int
    n: int
    experts: int | None = None
    stored_kn: bool = False
    mode: str | None = None
    """The matmul's mode, for a weight that no flow of the preprocessor takes."""
    violations: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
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
    def dtype(self) -> DType:
        """That of the codes which the matmul reads."""
        if self.mode != MX_A8W8.name:
            return FP4
        return DType.FLOAT8_E5M2 if self.data.dtype is DType.FLOAT8_E5M2 else E4M3

    @property
    def scale_dtype(self) -> DType | None:
        """What the stored scale means, where a flow can take it."""
        if self.family == FLOAT:
            return None
        return self.scale.dtype if self.scale and self.scale.dtype in HALVES else E8M0


class LeftOut(msgspec.Struct, frozen=True, omit_defaults=True):
    """A tensor of a checkpoint that is not judged, and why."""

    name: str
    left_out: str
    """Why."""
    scheme: str | None = None
    """For a weight in a scheme that is not modelled: that scheme. The model then cannot pass."""


def find_weights(headers: Headers, settings: Settings) -> tuple[list[Weight], list[LeftOut]]:
    """Sort the tensors into weights with their scales, and the rest."""
    finder = _Finder(headers, settings)
    found, scales = [], set()
    for name, tensor in headers.tensors.items():
        if name not in scales:
            each = finder.classify(tensor)
            found.append(each)
            if isinstance(each, Weight) and each.scale:
                scales.add(each.scale.name)
    found = [each for each in found if each.name not in scales]  # Some come before their weight.
    weights = [each for each in found if isinstance(each, Weight)]
    return weights, [each for each in found if isinstance(each, LeftOut)]


@lru_cache(maxsize=1 << 14)
def _why_no_matmul(ending: str) -> str | None:
    return next((reason for reason, names in _NO_MATMUL.items() if names.search(ending)), None)


class _Finder:
    def __init__(self, headers: Headers, settings: Settings) -> None:
        self.headers, self.tensors, self.schemes = headers, headers.tensors, headers.schemes
        self.only = set(settings.only)
        self.patterns = tuple(map(pattern_family, settings.patterns))
        self.stored_kn = tuple(settings.stored_kn)
        if _has_conv1d(headers):
            self.stored_kn += ("c_*", "q_attn")
        self.further: dict[str, str] = {}
        """For each layer that has one of `_FURTHER_TENSORS`, which one."""
        for name in self.tensors:
            layer, _, own = name.rpartition(".")
            if own in _FURTHER_TENSORS:
                self.further[layer] = own

    def classify(self, tensor: StoredTensor) -> Weight | LeftOut:
        name, shape = tensor.name, tensor.shape or ()
        is_float = tensor.dtype in _FLOATS
        label = self.schemes.label_of(name) if is_float else self.schemes.quantised_label(name)
        if len(shape) < 2 and (is_float or not name.endswith("weight")):
            return LeftOut(name, f"of rank {len(shape)}")
        if 0 in shape:
            return LeftOut(name, "empty")
        reason = _why_no_matmul(ending_of(name))
        if reason == _COMPANION and label and label not in (_UNQUANTISED, *_MODES):
            return LeftOut(name, f"part of a weight in {self._scheme_of(tensor)}")
        is_quantised_router = reason == _ROUTER and not is_float
        if reason and not is_quantised_router:
            return LeftOut(name, reason)
        if tensor.dtype in (DType.INT64, DType.BOOL) and not name.endswith("weight"):
            return LeftOut(name, _PARAMETER)
        if len(shape) < 2:
            return self._not_modelled(tensor)
        return self._float(tensor, label) if is_float else self._quantised(tensor, label)

    def _float(self, tensor: StoredTensor, label: str | None) -> Weight | LeftOut:
        name, shape = tensor.name, tensor.shape or ()
        is_stack = len(shape) == 3 and bool(_EXPERT_STACK.search(name))
        if len(shape) > 2 and not is_stack:
            return LeftOut(name, f"a float tensor of rank {len(shape)}")
        is_named_as_one = name.endswith(("weight", "kernel")) or layer_named(name)
        is_joined = len(shape) == 2 and _JOINED_EXPERTS.search(name)
        if not (is_named_as_one or is_stack or is_joined or name in self.only):
            return LeftOut(name, _PARAMETER)
        if label == _UNQUANTISED:
            return LeftOut(name, "labelled FLOAT")
        if label and (label.startswith("W16") or label.endswith("_SVD")):  # These do have floats.
            return self._not_modelled(tensor)
        if label:
            return _contradiction(FLOAT, tensor, label)
        if is_joined:
            return LeftOut(name, "all experts in one matrix", "a matrix of joined experts")
        warnings: tuple[Finding, ...] = ()
        stored_kn = matches(name, self.stored_kn)
        if is_stack and not stored_kn:
            stored_kn, warnings = self._stack_order(name, shape)
        k, n = shape[-2:] if stored_kn else (shape[-1], shape[-2])
        return Weight(
            family=FLOAT,
            data=tensor,
            k=k,
            n=n,
            experts=shape[0] if is_stack else None,
            stored_kn=stored_kn,
            warnings=warnings,
        )

    def _stack_order(self, name: str, shape: Shape) -> tuple[bool, tuple[Finding, ...]]:
        """Whether a float stack is [E, K, N], and a warning if that is assumed.

        transformers has saved stacks both ways round under the same names.
        """
        down_name = name.replace(GATE_UP, "down_proj")
        pair = [self.tensors.get(e) for e in (down_name.replace("down_proj", GATE_UP), down_name)]
        shapes = [each.shape[1:] for each in pair if each and each.shape and len(each.shape) == 3]
        if len(shapes) == 2 and pair[0] is not pair[1]:
            gate_up, down = shapes
            if gate_up == (down[1], 2 * down[0]):  # [H, 2I] and [I, H]
                return True, ()
            if gate_up == (2 * down[1], down[0]):  # [2I, H] and [H, I]
                return False, ()
        layer, hidden = layer_named(name), self.headers.config.hidden
        if layer and shape[1:].count(hidden or 0) == 1:
            hidden_is_k = layer.split != "k"
            return (shape[1] == hidden) == hidden_is_k, ()
        if name.endswith("weight"):  # As a Linear has it.
            return False, ()
        message = "nothing shows which axis of the float stack is K, so it is taken as [E, K, N]"
        return True, (finding("axes-assumed", message, "put the model's config.json beside it"),)

    def _quantised(self, tensor: StoredTensor, label: str | None) -> Weight | LeftOut:
        if label == _UNQUANTISED:
            return _contradiction("msmodelslim", tensor, label)
        integers = self.schemes.integer_scheme(tensor.name)
        own = self._with_scale(tensor, self.patterns, label)
        if own:
            if integers:
                return _contradiction(PATTERN, tensor, integers, "as FP4, if --pattern is right")
            return self._packed(tensor, *own, _MODES.get(label or ""))
        if label and label not in _MODES:
            return self._not_modelled(tensor)
        if not label and self.schemes.method not in _MX_METHODS:
            return self._not_modelled(tensor)
        further = self.further.get(tensor.name.rpartition(".")[0])
        if further and label:
            return _contradiction("msmodelslim", tensor, label, f"with a {further}")
        if further:
            return self._not_modelled(tensor, _FURTHER_TENSORS[further])
        is_fp8 = label == _MXFP8 or (not label and tensor.dtype in FP8)
        weight = self._mxfp8(tensor, label) if is_fp8 else self._mxfp4(tensor, label)
        if isinstance(weight, Weight) and integers:
            return _contradiction(weight.family, tensor, integers, "as MX")
        if weight:
            return weight
        if label:
            return _contradiction("msmodelslim", tensor, label)
        if self.schemes.format.startswith("mxfp4") and tensor.name.endswith("weight_packed"):
            return _contradiction("compressed-tensors", tensor, self.schemes.name)
        return self._not_modelled(tensor)

    def _mxfp4(self, tensor: StoredTensor, label: str | None) -> Weight | LeftOut | None:
        found = self._with_scale(tensor, FAMILIES, label)
        if found is None:
            return None
        family, scale = found
        has_fp8_scale = scale is not None and scale.dtype is E4M3
        if has_fp8_scale and (label or self.schemes.format.startswith("mxfp4")):
            return _contradiction(family.name, tensor, label or self.schemes.name, "as NVFP4")
        if label:
            return self._packed(tensor, family, scale, _MODES[label])
        if has_fp8_scale or self.schemes.format.startswith("nvfp4"):
            return self._not_modelled(tensor, _NVFP4)
        mode = MX_A4W4.name if self.schemes.has_fp4_activations else None
        return self._packed(tensor, family, scale, mode)

    def _mxfp8(self, tensor: StoredTensor, label: str | None) -> Weight | None:
        """Unless it is declared, the scale's shape tells MXFP8 from FP8 in blocks."""
        found = self._with_scale(tensor, MXFP8_FAMILIES, label)
        if found is None:
            return None
        family, scale = found
        if scale and scale.dtype not in MX_SCALES:
            return None
        *outer, k = tensor.shape or ()
        fits = scale is not None and scale.shape == (*outer, ceil_div(k, GROUP))
        if not (fits or label or "mxfp8" in self.schemes.name):
            return None
        return self._packed(tensor, family, scale, MX_A8W8.name)

    def _with_scale(
        self, tensor: StoredTensor, families: tuple[Family, ...], label: str | None
    ) -> tuple[Family, StoredTensor | None] | None:
        """The family that would name and store a weight so, and its scale unless that is lost."""
        without_scale = None
        for family in families:
            scale_name = family.scale_of(tensor.name)
            if scale_name is None or tensor.dtype not in family.containers:
                continue
            scale = self.tensors.get(scale_name)
            if scale is None:
                if family.certain or label or self.headers.damaged:
                    without_scale = without_scale or (family, None)
            # FP8 scales beside packed bytes are NVFP4. Any others belong to integer weights.
            elif family.certain or scale.dtype in (*family.scales, E4M3):
                return family, scale
            elif label:
                return None
        return without_scale

    def _packed(
        self, data: StoredTensor, family: Family, scale: StoredTensor | None, mode: str | None
    ) -> Weight:
        *outer, k = data.shape or ()
        if mode != MX_A8W8.name:
            k *= CONTAINERS.get(data.dtype or FP4, 1)
        scale_rank = len(scale.shape or ()) if scale else 3
        if k == GROUP and len(outer) > 1 and len(outer) >= scale_rank:  # [..., N, K / 32, 16]
            k *= outer.pop()
        violation = scale_violation(family, scale, tuple(outer), k) if scale else None
        error = None
        if scale is None:
            error = f"its scale {family.scale_of(data.name)} is in no file that could be read"
        elif len(outer) > 2:
            error = f"a packed tensor of rank {len(outer) + 1} is not modelled"
        return Weight(
            family=family.name,
            data=data,
            scale=scale,
            k=k,
            n=outer[-1],
            experts=outer[0] if len(outer) == 2 else None,
            mode=mode,
            violations=(violation,) if violation else (),
            error=error,
        )

    def _not_modelled(self, tensor: StoredTensor, stored: str | None = None) -> LeftOut:
        scheme = self._scheme_of(tensor, stored)
        return LeftOut(tensor.name, f"quantised as {scheme}", scheme)

    def _scheme_of(self, tensor: StoredTensor, stored: str | None = None) -> str:
        """What the model calls a tensor's scheme, and what its storage suggests."""
        said = self.schemes.integer_scheme(tensor.name) or self.schemes.quantised_label(tensor.name)
        if said:
            return said
        declared, stored = self.schemes.name, stored or self._scheme_by_storage(tensor)
        if declared and stored:
            return f"{declared} ({stored})"
        return declared or stored or f"a scheme with {tensor.dtype or 'unknown'} codes"

    def _scheme_by_storage(self, tensor: StoredTensor) -> str | None:
        name = tensor.name
        if name.endswith("qweight"):
            return "GPTQ or AWQ"
        if tensor.dtype in FP8:
            scales = [self.tensors.get(each.scale_of(name) or "") for each in MXFP8_FAMILIES[1:]]
            return "block FP8" if any(scales) else "FP8"
        if tensor.dtype is DType.INT32 and name.endswith("weight_packed"):
            return "pack-quantized integers"
        return None


def _has_conv1d(headers: Headers) -> bool:
    """Whether the model is of GPT-2's kind. Its attention layer [K, 3K] shows that too."""
    if headers.config.model_type in _CONV1D_MODELS:
        return True
    shapes = [
        e.shape or () for name, e in headers.tensors.items() if name.endswith("c_attn.weight")
    ]
    return any(len(shape) == 2 and shape[1] == 3 * shape[0] for shape in shapes)


def _contradiction(family: str, tensor: StoredTensor, declared: str, how: str = "") -> Weight:
    """A weight that is not stored as it is declared. Its extents are those of its storage."""
    *outer, n, k = tensor.shape or ()
    how = how or f"as {tensor.dtype}, in a form that this scheme does not have"
    violation = finding(
        "storage-contradicts-description",
        f"the weight is declared as {declared}, and is stored {how}",
        "take the weights and their description from one run of the quantiser",
    )
    experts = outer[0] if outer else None
    return Weight(family=family, data=tensor, k=k, n=n, experts=experts, violations=(violation,))
