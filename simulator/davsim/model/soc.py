"""The DAV_3510 parts. Only the vector core count changes what a kernel does."""

import logging
import re
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache

from .errors import InputError, listed, spelling_hint

DEFAULT_SOC = "Ascend950PR_9599"
"""The name of the SoC that is simulated unless another is asked for."""


class NpuArch(IntEnum):
    """The NPU architectures that are modelled, by CANN's names and numbers."""

    DAV_3510 = 3510


@dataclass(frozen=True)
class Soc:
    """One chip model: its cores and the sizes of its memories."""

    name: str
    vector_cores: int
    gm_bytes: int
    arch: NpuArch = NpuArch.DAV_3510
    ub_bytes: int = 253952
    """The unified buffer of one vector core, less what the compiler keeps."""
    block_bytes: int = 32

    @classmethod
    def named(cls, name: "str | Soc | None" = None, vector_cores: int | None = None) -> "Soc":
        """A part by its name, its suffix or its family, such as `Ascend950PR`.

        `vector_cores` caps the cores, as a process can.
        """
        soc = name if isinstance(name, Soc) else _part(name or DEFAULT_SOC)
        if vector_cores is None:
            return soc
        if not 1 <= vector_cores <= _MAX_BLOCKS:
            raise InputError(f"the vector core count is 1 to {_MAX_BLOCKS}, not {vector_cores}")
        return replace(soc, vector_cores=vector_cores)


_MAX_BLOCKS = 65535

# Prefix, vector cores, and each suffix's GM in GiB.
_PARTS = (
    ("Ascend950PR", 8, {"950z": 24}),
    ("Ascend950PR", 56, {"9579": 128, "957b": 112, "957bx": 112, "957c": 84, "957d": 96}),
    ("Ascend950PR", 64, {"9589": 128, "958b": 112}),
    ("Ascend950PR", 72, {"9599": 128}),
    ("Ascend950DT", 16, {"950x": 24, "950y": 16}),
    ("Ascend950DT", 56, {"9571": 144, "9572": 96, "9573": 126, "9574": 84}),
    ("Ascend950DT", 56, {"9575": 96, "9576": 64, "9577": 84, "9578": 56}),
    ("Ascend950DT", 64, {"9581": 144, "9581x": 144, "9582": 96, "9582x": 96, "9583": 126}),
    ("Ascend950DT", 64, {"9584": 84, "9585": 96, "9586": 64, "9587": 84, "9588": 56}),
    ("Ascend950DT", 72, {"9591": 144, "95A1": 144, "9592": 96, "9595": 96, "95A2": 96, "9596": 64}),
)

SOCS = {
    f"{prefix}_{suffix}": Soc(f"{prefix}_{suffix}", cores, gib << 30)
    for prefix, cores, suffixes in _PARTS
    for suffix, gib in suffixes.items()
}
"""Every known SoC, by name."""

_BY_SPELLING = {
    spelling.casefold(): soc
    for name, soc in SOCS.items()
    for spelling in (name.removeprefix("Ascend"), name.partition("_")[2])
}

_FAMILIES = {"950": DEFAULT_SOC, "950pr": DEFAULT_SOC, "950dt": "Ascend950DT_9591"}
"""A family stands for its largest part."""


def _part(name: str) -> Soc:
    spelling = name.strip().casefold().removeprefix("ascend")
    if spelling in _BY_SPELLING:
        return _BY_SPELLING[spelling]
    if spelling in _FAMILIES:
        return _largest_of(spelling)
    shown = name.strip()[:200]
    if re.match(r"[ _-]?(?!95)\d{3}", spelling):  # Ascend960DT is no slip for Ascend950DT.
        raise InputError(f"the chip {shown} is not modelled; davsim models the Ascend 950")
    names = [*SOCS, *(f"Ascend{family.upper()}" for family in _FAMILIES)]
    hint = spelling_hint(shown, names) or spelling_hint(f"Ascend{shown}", names)
    advice = hint or f"; these are: {listed(SOCS, len(SOCS))}"
    if shown.casefold().startswith("ascend"):
        raise InputError(f"the chip {shown} is not modelled{advice}")
    raise InputError(f"unknown SoC {shown!r}{advice}")


@cache
def _largest_of(family: str) -> Soc:
    """Pick the part, and say which. The cache makes a process say it once."""
    soc = SOCS[_FAMILIES[family]]
    logging.getLogger("davsim").warning(
        "davsim: note: Ascend%s is a family; taking %s, with %d vector cores",
        family.upper(),
        soc.name,
        soc.vector_cores,
    )
    return soc
