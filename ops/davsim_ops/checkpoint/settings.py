"""What the user chooses for a whole checkpoint."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, get_args

from davsim import DType, Finding, InputError, Soc
from davsim_ops.quant.operands import HALVES

from .stored.layers import ASSUMED, Split, layer_named

Flow = Literal["auto", "mx", "tcg"]
WeightLayout = Literal["nd", "nz"]
Server = Literal["vllm-ascend"]

MAX_RANKS = 4096
_AXES: dict[str, Split] = {"k": "k", "n": "n", "none": "none"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user chooses for a whole checkpoint.

    A glob is held against a whole tensor name, and against each of its dotted parts.
    """

    tp: int = 1
    """The number of tensor-parallel ranks."""
    flow: Flow = "auto"
    """`auto` is MX for weights with MX scales, and T-CG for the others.

    `mx` takes only the former. In a model that is all float, it quantises the weights to MX.
    """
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
    ep: bool = False
    """The ranks take whole experts. The other layers are split as before."""
    server: Server | None = None
    """Prepare the weights as this server does, and not with the preprocessor. It is `--as`."""
    fit_fp8: bool = False
    """Move a power of two out of each column's T-CG scales, and into yScale."""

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
        if self.scale_dtype is DType.FLOAT8_E8M0 and (self.flow == "tcg" or self.layout == "nd"):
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
            if "=" not in split or split.rpartition("=")[2].lower() not in _AXES:
                raise InputError(f"--split {split!r} is not GLOB=k, GLOB=n or GLOB=none")
        self._require_a_possible_server()
        if self.fit_fp8 and (self.server or self.flow == "mx" or self.scale_dtype not in HALVES):
            raise InputError("--fit-fp8 is for T-CG: the MX matmul takes no yScale")

    def _require_a_possible_server(self) -> None:
        if self.server is None:
            return
        if self.server not in get_args(Server):
            raise InputError(f"--as is {' or '.join(get_args(Server))}, not {self.server}")
        if self.flow == "tcg" or self.layout == "nd":
            raise InputError(f"{self.server} has no T-CG flow: leave out --flow and --layout")

    def split_of(self, name: str) -> Split:
        """The axis along which the ranks share a weight, as far as its name alone says."""
        if self.tp == 1:
            return "none"
        return chosen_split(name, self.splits) or (layer_named(name) or ASSUMED).split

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


def chosen_split(name: str, splits: Iterable[str]) -> Split | None:
    """The axis of the last `--split` that matches a name."""
    found = None
    for split in splits:
        glob, _, axis = split.rpartition("=")
        if matches(name, [glob]):
            found = _AXES[axis.lower()]
    return found


def matches(name: str, globs: Iterable[str]) -> bool:
    """Whether a glob matches the whole name, or whole dotted parts of it."""
    return any(fnmatchcase(f".{name}.", f"*.{glob}.*") or fnmatchcase(name, glob) for glob in globs)


def finding(rule: str, message: str, hint: str | None = None) -> Finding:
    """A violation or a warning of the checkpoint's own rules, which come before any op's."""
    return Finding("checkpoint", rule, message, hint)
