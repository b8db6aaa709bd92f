"""The contract, in upstream's order. Each rule comes with the change to the call that meets it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from davsim import PARAM_NULLPTR, Call, Descriptor, DType, Rule, Shape, Violation, ceil_div
from davsim_ops.quant.checks import either

from .numerics import BLOCK, E2M1, E8M0, ROUND_MODES, SCALE_ALGS, SOURCES

X, Y, SCALE = "x", "yOut", "mxscaleOut"
ROUND_MODE = "roundModeOptional"
BLOCK_SIZES = range(BLOCK, 1024 + 1, BLOCK)
TARGETS = {dtype.number: dtype for dtype in ROUND_MODES}
"""By its dstType, each dtype of y."""
_MOST_AXES = 7


def scale_shape(shape: Shape, axis: int = -1, block_size: int = BLOCK) -> Shape:
    """The shape of the scales of an x with this shape."""
    sizes = list(shape)
    sizes[axis] = ceil_div(sizes[axis], 2 * block_size)
    return (*sizes, 2)


@dataclass(frozen=True)
class Arguments:
    """A call in which no tensor is null. The fields have aclnn's names."""

    x: Descriptor
    yOut: Descriptor
    mxscaleOut: Descriptor
    axis: int
    roundModeOptional: str
    dstType: int
    blocksize: int
    scaleAlg: int
    dstTypeMax: float = 0.0
    maxLowBound: float = 0.0

    @classmethod
    def of(cls, call: Call) -> "Arguments":
        """The arguments of a call whose three tensors are present."""
        values: dict[str, Any] = {**call.tensors, **call.attrs}
        return cls(**values)

    @property
    def has_axis(self) -> bool:
        """Whether x has the axis that `axis` names."""
        return -self.x.rank <= self.axis < self.x.rank

    @property
    def scale_shape(self) -> Shape:
        """The shape that mxscaleOut must have."""
        return scale_shape(self.x.shape, self.axis, self.blocksize)

    @property
    def scale_algs(self) -> tuple[int, ...]:
        """The values of scaleAlg that upstream accepts."""
        if self.yOut.dtype is E2M1 and self.blocksize == BLOCK:
            return (*SCALE_ALGS[E2M1], 2)
        return SCALE_ALGS[self.yOut.dtype]


def _shaped(tensor: Descriptor, shape: Shape) -> Descriptor:
    return tensor if tensor.shape == shape else Descriptor.of(tensor.dtype, shape)


def _with_fitting_scale(a: Arguments) -> Arguments:
    return replace(a, mxscaleOut=_shaped(a.mxscaleOut, a.scale_shape)) if a.has_axis else a


def _with_shape(a: Arguments, shape: Shape) -> Arguments:
    """Another shape for x, and the outputs that go with it."""
    return _with_fitting_scale(replace(a, x=_shaped(a.x, shape), yOut=_shaped(a.yOut, shape)))


def _with_size(a: Arguments, axis: int, size: int) -> Arguments:
    sizes = list(a.x.shape)
    sizes[axis] = size
    return _with_shape(a, tuple(sizes))


def _with_fewer_axes(a: Arguments) -> Arguments:
    """The axes before the quantised one become one, and so do those after it."""
    shape = a.x.shape or (1,)
    place = a.axis % a.x.rank if a.has_axis else len(shape) - 1
    before, after = prod(shape[:place]), prod(shape[place + 1 :])
    if place == len(shape) - 1:
        return _with_shape(replace(a, axis=-1), (before, shape[place]))
    return _with_shape(replace(a, axis=1), (before, shape[place], after))


def _changes(before: Arguments, after: Arguments) -> Iterator[str]:
    """Yield in words each change from one set of arguments to another."""
    for name, new in vars(after).items():
        old = getattr(before, name)
        if new == old:
            continue
        if not isinstance(new, Descriptor):
            yield f"set {name} to {new!r}"
        elif new.dtype is not old.dtype:
            yield f"make {name} {new.dtype}"
        elif name == X and new.numel > old.numel:
            yield f"pad x with zeros to {list(new.shape)}"
        else:
            yield f"pass {name} as {list(new.shape)}"


_Fix = Callable[[Arguments], Arguments]


def _rule(
    id: str,
    requires: str,
    holds: Callable[[Arguments], object],
    message: Callable[[Arguments], str],
    fix: _Fix,
) -> tuple[Rule[Arguments], _Fix]:
    """Make a rule, and pair it with its fix. The hint lists what the fix changes."""
    return Rule(id, requires, holds, message, hint=lambda a: "; ".join(_changes(a, fix(a)))), fix


def _with_target_dtype(a: Arguments) -> Arguments:
    dtype = TARGETS.get(a.dstType, DType.FLOAT8_E4M3FN)
    return replace(a, yOut=a.yOut.replace(dtype=dtype))


def _round_mode_message(a: Arguments) -> str:
    modes = either(map(repr, ROUND_MODES[a.yOut.dtype]))
    return f"the round mode is {a.roundModeOptional!r:.40}; {a.yOut.dtype} takes {modes}"


def _block_size_fits(a: Arguments) -> bool:
    if a.x.dtype is DType.FLOAT:
        return a.blocksize == BLOCK
    return a.blocksize in BLOCK_SIZES


def _block_size_message(a: Arguments) -> str:
    needed = "32" if a.x.dtype is DType.FLOAT else "a multiple of 32 from 32 to 1024"
    return f"blocksize is {a.blocksize}; for a {a.x.dtype} x it must be {needed}"


def _scale_alg_message(a: Arguments) -> str:
    algs = either(a.scale_algs)
    return f"scaleAlg is {a.scaleAlg}; {a.yOut.dtype} in blocks of {a.blocksize} takes {algs}"


def _nulls(call: Call) -> str:
    return " and ".join(name for name in (X, Y, SCALE) if name not in call.tensors)


_NOT_NULL = Rule[Call](
    "required-not-null",
    "x, yOut and mxscaleOut are not null",
    lambda call: not _nulls(call),
    lambda call: f"{_nulls(call)} must not be null",
    PARAM_NULLPTR,
    lambda call: f"pass {_nulls(call)}",
)

_RULES_AND_FIXES = (
    _rule(
        "x-dtype",
        f"x is {either(SOURCES)}",
        lambda a: a.x.dtype in SOURCES,
        lambda a: f"x is {a.x.dtype}, not {either(SOURCES)}",
        lambda a: replace(a, x=a.x.replace(dtype=DType.BF16)),
    ),
    _rule(
        "y-dtype",
        f"yOut is {either(ROUND_MODES)}",
        lambda a: a.yOut.dtype in ROUND_MODES,
        lambda a: f"yOut is {a.yOut.dtype}, not {either(ROUND_MODES)}",
        _with_target_dtype,
    ),
    _rule(
        "scale-dtype",
        f"mxscaleOut is {E8M0}",
        lambda a: a.mxscaleOut.dtype is E8M0,
        lambda a: f"mxscaleOut is {a.mxscaleOut.dtype}, not {E8M0}",
        lambda a: replace(a, mxscaleOut=a.mxscaleOut.replace(dtype=E8M0)),
    ),
    _rule(
        "round-mode",
        "the round mode is null or 'rint'; for FP4 it may also be 'round' or 'floor'",
        lambda a: a.roundModeOptional in ROUND_MODES[a.yOut.dtype],
        _round_mode_message,
        lambda a: replace(a, roundModeOptional="rint"),
    ),
    _rule(
        "dst-type",
        "dstType is the number of yOut's dtype",
        lambda a: a.dstType == a.yOut.dtype.number,
        lambda a: f"dstType is {a.dstType}, and {a.yOut.dtype} is {a.yOut.dtype.number}",
        lambda a: replace(a, dstType=a.yOut.dtype.number),
    ),
    _rule(
        "block-size",
        "blocksize is a multiple of 32 from 32 to 1024, and 32 for a FLOAT x",
        _block_size_fits,
        _block_size_message,
        lambda a: _with_fitting_scale(replace(a, blocksize=BLOCK)),
    ),
    _rule(
        "scale-alg",
        f"scaleAlg is 0; or 1 for FP8; or 2 for {E2M1} with blocks of 32",
        lambda a: a.scaleAlg in a.scale_algs,
        _scale_alg_message,
        lambda a: replace(a, scaleAlg=0),
    ),
    _rule(
        "x-rank",
        f"x has rank 1 to {_MOST_AXES}",
        lambda a: 1 <= a.x.rank <= _MOST_AXES,
        lambda a: f"x has rank {a.x.rank}, not 1 to {_MOST_AXES}",
        _with_fewer_axes,
    ),
    _rule(
        "axis",
        "axis is from -rank to rank - 1",
        lambda a: a.has_axis,
        lambda a: f"axis is {a.axis}, and x has the axes {-a.x.rank} to {a.x.rank - 1}",
        lambda a: _with_fitting_scale(replace(a, axis=-1)),
    ),
    _rule(
        "fp4-last-even",
        "for FP4, the last size of x is even",
        lambda a: a.yOut.dtype.bits != 4 or a.x.shape[-1] % 2 == 0,
        lambda a: f"the last size of x is {a.x.shape[-1]}; for {a.yOut.dtype} it must be even",
        lambda a: _with_size(a, -1, a.x.shape[-1] + 1),
    ),
    _rule(
        "y-shape",
        "yOut has the shape of x",
        lambda a: a.yOut.shape == a.x.shape,
        lambda a: f"yOut is {list(a.yOut.shape)}, and x is {list(a.x.shape)}",
        lambda a: replace(a, yOut=_shaped(a.yOut, a.x.shape)),
    ),
    _rule(
        "scale-shape",
        "mxscaleOut has the shape of x, with ceil(K / (2 * blocksize)) for the size K on the "
        "axis, and 2 appended",
        lambda a: a.mxscaleOut.shape == a.scale_shape,
        lambda a: f"mxscaleOut is {list(a.mxscaleOut.shape)}, not {list(a.scale_shape)}",
        _with_fitting_scale,
    ),
    _rule(
        "float-axis-size",
        "a FLOAT x has at least 32 elements on the axis",
        lambda a: a.x.dtype is not DType.FLOAT or a.x.shape[a.axis] >= BLOCK,
        lambda a: f"x has {a.x.shape[a.axis]} elements on the axis; a FLOAT x needs 32 or more",
        lambda a: _with_size(a, a.axis, BLOCK),
    ),
)

RULES: tuple[Rule[Any], ...] = (_NOT_NULL, *(rule for rule, _ in _RULES_AND_FIXES))


def violations(call: Call) -> Iterator[Violation]:
    """The rules that a call breaks. Each is judged with the fixes of those before it in place."""
    if not _NOT_NULL.holds(call):
        yield _NOT_NULL.violation(call.op, call)
        return
    a = Arguments.of(call)
    for rule, fix in _RULES_AND_FIXES:
        if not rule.holds(a):
            yield rule.violation(call.op, a)
            a = fix(a)
