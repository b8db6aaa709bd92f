"""What the user chooses for a whole checkpoint."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, get_args

from davsim import DType, Finding, InputError, Soc
from davsim_ops.quant.operands import HALVES

Flow = Literal["auto", "mx", "tcg"]
WeightLayout = Literal["nd", "nz"]
Split = Literal["k", "n", "none"]

MAX_RANKS = 4096
_ROW_PARALLEL = re.compile(
    r"(^|\.)(o_proj|out_proj|wo|down_proj|w2|mlp2|fc2)(_blocks|_weight)?(\.|$)"
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user chooses for a whole checkpoint.

    A glob is held against a whole tensor name, and against each of its dotted parts.
    """

    tp: int = 1
    """The number of tensor-parallel ranks."""
    flow: Flow = "auto"
    """`auto` is MX for weights with MX scales, and T-CG for the others."""
    layout: WeightLayout | None = None
    """T-CG's: "nd", the default, is the transposed weight, and "nz" the non-transposed one."""
    scale_dtype: DType | str = DType.BF16
    """That of the T-CG scales that are widened or quantised. E8M0 makes float weights MX."""
    nd_mx_scale: bool = False
    patterns: Iterable[str] = ()
    """Further namings of a packed weight and its scale, such as `*.qweight=*.scales`."""
    splits: Iterable[str] = ()
    """`GLOB=k`, `GLOB=n` or `GLOB=none`. The last that matches wins."""
    only: Iterable[str] = ()
    skip: Iterable[str] = ()
    stored_kn: Iterable[str] = ()
    """Globs for float weights that are stored [K, N]."""
    soc: Soc | str | None = None

    def __post_init__(self) -> None:
        for name in ("patterns", "splits", "only", "skip", "stored_kn"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        object.__setattr__(self, "scale_dtype", DType.parse(self.scale_dtype))
        object.__setattr__(self, "soc", Soc.named(self.soc))
        if not 1 <= self.tp <= MAX_RANKS:
            raise InputError(f"--tp is 1 to {MAX_RANKS}, not {self.tp}")
        if self.flow not in get_args(Flow) or self.layout not in (None, *get_args(WeightLayout)):
            raise InputError(
                f"--flow is auto, mx or tcg and --layout nd or nz, not {self.flow}, {self.layout}"
            )
        if self.flow == "mx" and self.layout == "nd":
            raise InputError("the preprocessor makes no ND weight for MX: leave out --layout")
        if self.scale_dtype not in (*HALVES, DType.FLOAT8_E8M0):
            raise InputError(
                f"--scale-dtype is {' or '.join(HALVES)}, or E8M0 for MX, not {self.scale_dtype}"
            )
        if self.scale_dtype is DType.FLOAT8_E8M0 and (self.flow != "auto" or self.layout == "nd"):
            raise InputError(
                "--scale-dtype E8M0 makes float weights MX: leave out --flow and --layout"
            )
        for pattern in self.patterns:
            sides = pattern.split("=")
            if [side.count("*") for side in sides] != [1, 1] or sides[0] == sides[1]:
                raise InputError(
                    f"--pattern {pattern!r} is not WEIGHT=SCALE with one * on each side, "
                    "such as '*.qweight=*.scales'"
                )
        for split in self.splits:
            if "=" not in split or split.rpartition("=")[2].lower() not in get_args(Split):
                raise InputError(f"--split {split!r} is not GLOB=k, GLOB=n or GLOB=none")

    def split_of(self, name: str) -> Split:
        """The axis along which the ranks share a weight."""
        if self.tp == 1:
            return "none"
        found: Split = "k" if _ROW_PARALLEL.search(name) else "n"
        for split in self.splits:
            glob, _, axis = split.rpartition("=")
            if matches(name, [glob]):
                found = next(each for each in get_args(Split) if each == axis.lower())
        return found

    def idle_globs(self, names: Collection[str]) -> Iterator[str]:
        """A warning for each glob that fits no tensor: a misspelt one would change the verdict."""
        globs = {
            "--only": self.only,
            "--skip": self.skip,
            "--stored-kn": self.stored_kn,
            "--split": [split.rpartition("=")[0] for split in self.splits],
            "--pattern": [pattern.partition("=")[0] for pattern in self.patterns],
        }
        for flag, given in globs.items():
            for glob in given:
                if not any(matches(name, [glob]) for name in names):
                    yield f"{flag} {glob!r} matches no tensor"


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(f".{name}.", f"*.{glob}.*") or fnmatchcase(name, glob) for glob in globs)


def finding(rule: str, message: str, hint: str | None = None) -> Finding:
    """A violation of the checkpoint's own rules, which come before those of any op."""
    return Finding("checkpoint", rule, message, hint)
