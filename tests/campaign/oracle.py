"""Which exit statuses a change may get. It follows docs/compare.md, and never asks davsim."""

from collections.abc import Callable
from typing import NamedTuple

UNTOUCHED = frozenset({0})
HARMLESS = frozenset({0, 2})
"""A correct device could have left this, so it is no finding."""
LOST = frozenset({2})
"""Something is missing, cut or repeated, and all the rest is right: the verdict stays open."""
WRONG = frozenset({1, 2})
"""It never passes. Whether it is a finding depends on how much the other side knows."""
ANY = frozenset({0, 1, 2})


class Change(NamedTuple):
    kind: str
    part: str
    """What it strikes, such as "call input", "kernel output" or "device"."""
    allowed: frozenset
    state: object
    """The side after the change."""
    where: str = ""
    facts: frozenset = frozenset()
    """What else the rules below ask about."""


class Exemption(NamedTuple):
    reason: str
    pairs: tuple
    """The starts of the names of the pairs of sides."""
    covers: Callable[[Change], bool]
    allowed: frozenset = HARMLESS


VERIFY, TRACE, MANIFEST, DUMPS = "verify DUMP", "compare TRACE", "compare MANIFEST", "compare DUMP"


def _is_judged_alone(change):
    """Whether both dumps pass `verify`, and the change is in no input of the call."""
    return "verified" in change.facts and change.part == "call" and "in place" not in change.facts


EXEMPTIONS = [
    Exemption(
        "A dump alone does not say which calls the program made, or on how many devices.",
        (VERIFY,),
        lambda c: c.kind in ("delete call", "repeat call", "delete device"),
    ),
    Exemption(
        "What is left is the honest dump of a run on one device.",
        (TRACE,),
        lambda c: c.kind == "delete device" and "replica" in c.facts,
    ),
    Exemption(
        "A manifest's weights that a dump never touches are out of scope.",
        (MANIFEST,),
        lambda c: c.kind == "delete call" and "only shard" in c.facts,
    ),
    Exemption(
        "Only strides say that a copy needs a kernel. Without its files it looks like a memcpy.",
        (VERIFY, MANIFEST),
        lambda c: "copy kernel gone" in c.facts,
        ANY,
    ),
    Exemption(
        "A call without any L0 file is what a memcpy leaves, or a dump of L2 files alone.",
        (VERIFY, TRACE, MANIFEST),
        lambda c: "no L0 left" in c.facts,
    ),
    Exemption(
        "The other side supplies a call's inputs, as it does for a dump of outputs.",
        (TRACE, MANIFEST, DUMPS),
        lambda c: (c.kind, c.part) == ("delete file", "call input"),
    ),
    Exemption(
        "A digest cannot check an input that is dumped from an offset, or has idle bytes.",
        ("compare TRACE DUMP (digests",),
        lambda c: c.part == "call input" and "partly digested" in c.facts,
        ANY,
    ),
    Exemption(
        "L0 files that hold a call's inputs and write all its outputs are the whole call.",
        (VERIFY, TRACE),
        lambda c: "whole in L0" in c.facts,
    ),
    Exemption(
        "CANN relabels a kernel's inputs and orders them as it likes, so only their bytes count.",
        (VERIFY, TRACE, MANIFEST, DUMPS),
        lambda c: c.part == "kernel input" and ("label" in c.facts or c.kind == "swap payloads"),
        ANY,
    ),
    Exemption(
        "With no trace, nothing says how the caller labelled an input, or the target of a copy.",
        (VERIFY,),
        lambda c: "label" in c.facts and (c.part == "call input" or "copy kernel" in c.facts),
        ANY,
    ),
    Exemption(
        "A quantiser rounds, so a nearby input has the same outputs, and no L0 file shows it.",
        (VERIFY,),
        lambda c: c.part == "call input" and "flip" in c.kind and "DynamicMxQuant" in c.where,
        ANY,
    ),
    Exemption(
        "A call that works in place may list its output among its inputs.",
        (VERIFY,),
        lambda c: (c.kind, c.part) == ("repeat payload", "call input") and "Inplace" in c.where,
    ),
    Exemption(
        "An input that no known view turns into the kernel's may have been gathered otherwise.",
        (VERIFY,),
        lambda c: (c.kind, c.part) == ("flip", "call input") and "gathers" in c.facts,
        WRONG,
    ),
    Exemption(
        "A byte that two files show, and that changes in only one, makes a dump contradict itself.",
        (VERIFY,),
        lambda c: c.kind == "flip idle byte" and "shown twice" in c.facts,
        ANY,
    ),
    Exemption(
        "A caller states the shape of a plain storage as it likes, and a dump has no view.",
        (VERIFY,),
        lambda c: c.kind == "transpose shape",
        ANY,
    ),
    Exemption(
        "Where the model cannot run a call, nothing says which bytes are arbitrary, or only close.",
        (DUMPS, "compare FOLDER"),
        lambda c: c.kind.startswith(("flip idle byte", "last place")) and not _is_judged_alone(c),
        ANY,
    ),
]
"""The changes that a pair of sides cannot tell from an honest run, or from a fault."""


def _exemption(pair, change):
    return next((e for e in EXEMPTIONS if pair.startswith(e.pairs) and e.covers(change)), None)


def allowed(pair, change):
    return (_exemption(pair, change) or change).allowed


def must_agree(change):
    """Whether `verify DUMP` and `compare TRACE DUMP` owe this change the same exit status."""
    is_damage = change.kind in ("delete file", "empty file", "cut file", "cut header", "flip")
    is_exempt = any(_exemption(pair, change) for pair in (VERIFY, TRACE))
    return is_damage and not is_exempt
