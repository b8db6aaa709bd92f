"""The findings that need no search: they describe the whole output, or what no kind explains."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np

from davsim.model import Array, Bytes, align, codes_at, unpack

from ..pair import Pair, spelled, windows
from ..relayout import relayout
from ..results import Diagnosis
from .kinds import registry
from .remainder import Remainder
from .spot_check import STRAY_BYTES
from .subject import dense
from .wording import holding, spans

CAUSELESS = ("dtype-mislabelled", "size-mismatch", "isolated-bits", "unexplained")
"""Kinds that state a fact and so cannot be weak."""
_EXAMPLES = 3
_WORST_FRACTALS = 8


class NearMiss(NamedTuple):
    """A guess that was built in full, and left some bytes wrong."""

    remaining_bytes: int
    fault: str


def mislabelled(pair: Pair) -> Diagnosis:
    """Make the finding on a wrong dtype label, with a few codes read under both dtypes."""
    own, label = pair.tensor.dtype, pair.actual_dtype
    assert label is not None
    seen = f"The bytes are labelled {label}, and {own} is expected."
    if label.bits == own.bits == pair.dtype.bits:
        head = np.arange(min(64, pair.actual.size * 8 // own.bits))
        distinct = dict.fromkeys(codes_at(pair.actual, head, own).tolist())
        codes = np.array(list(distinct), own.code_type)
        shown = zip(codes.tolist(), spelled(codes, own), spelled(codes, label), strict=True)
        meanings = [f"{c:#x} is {a} as {own} and {b} as {label}" for c, a, b in shown if a != b]
        if meanings:
            seen += f" {'; '.join(meanings[:_EXAMPLES])}."
    return Diagnosis(
        id="dtype-mislabelled",
        observation=seen,
        advice="The bits were kept and the label changed, so the values are not the same.",
        details={"found": label, "needed": own},
    )


def size_mismatch(pair: Pair, size: int) -> Diagnosis:
    """Make the finding on a length other than `size`, and say if a usual rounding gives it."""
    found, tensor = pair.actual.size, pair.tensor
    meanings = {
        **{align(size + 32, step): f"32 more, rounded up to {step}" for step in (512, 32)},
        **{align(size, step): f"that rounded up to {step}" for step in (512, 32)},
        tensor.dtype.nbytes(tensor.numel): "the size without padding",
    }
    meaning = f", which is {meanings[found]}" if found in meanings else ""
    advice = "The dump probably includes the allocator's padding. Save only the tensor's bytes."
    if found < size:
        advice = "The dump was cut short."
    return Diagnosis(
        id="size-mismatch",
        observation=f"Expected {size:,} bytes and found {found:,}{meaning}.",
        advice=advice,
        details={"found": found, "needed": size},
    )


def output_unwritten(pair: Pair) -> Diagnosis | None:
    """Return a finding if every byte holds the prior contents, or one repeated byte."""

    def holds(fill: Bytes | int, window: slice) -> bool:
        under = fill if isinstance(fill, int) else fill[window]
        return not (pair.actual[window] != under).any()

    if not pair.differing or pair.common <= 1:
        return None
    fills: list[Bytes | int] = [int(pair.actual[0])]
    if pair.prior is not None:
        fills.insert(0, pair.prior)
    for fill in fills:
        if all(holds(fill, window) for window in windows(pair.common)):
            return Diagnosis(
                id="output-unwritten",
                observation=f"Nothing was written: all of it holds {holding(fill, pair)}.",
                advice="Check the launch, the synchronisation before the dump, and its address.",
                explained_bytes=pair.differing,
            )
    return None


def isolated_bits(left: Remainder) -> Diagnosis:
    """List the few bytes that still differ, each with its index and XOR mask."""
    pair, offsets = left.pair, left.offsets(STRAY_BYTES)
    masks = left.flips[offsets].tolist()
    places = [
        {"byte": byte, "xor": mask, "index": None}
        for byte, mask in zip(offsets, masks, strict=True)
    ]
    if left.in_place:
        high = [pair.dtype.bits == 4 and not mask & 0x0F for mask in masks]
        described = pair.describe(np.array(offsets) * 8 // pair.dtype.bits + high)
        for place, difference in zip(places, described, strict=True):
            place["index"] = difference.index and list(difference.index)
    texts = []
    for place in places:
        where = f" at {place['index']}" if place["index"] else ""
        texts.append(f"byte {place['byte']:,}{where} by XOR {place['xor']:#04x}")
    return Diagnosis(
        id="isolated-bits",
        observation=f"No pattern, and so no cause: {'; '.join(texts)}.",
        explained_bytes=len(offsets),
        details={"bytes": places},
    )


def unexplained(
    left: Remainder, before: Sequence[Sequence[Diagnosis]], nearest: NearMiss | None
) -> Diagnosis:
    """Describe differences that no kind explains: where they lie, and the nearest miss.

    `left` holds all the differences, and `before` the faults that explain some of them.
    """
    pair = left.pair
    remaining = before[-1][0].remaining_bytes if before else left.count
    named = {finding.id for tied in before for finding in tied}
    box, fractals, cores = _box(left), _per_fractal(left), _per_core(left)
    details: dict[str, Any] = {
        "first": msgspec.to_builtins(pair.differences(STRAY_BYTES)),
        "box": box,
        "fractals": fractals,
        "cores": cores,
        "ruled_out": sorted(registry.ADVICE.keys() - named),
    }
    which = f"the other {remaining:,}" if before else f"{remaining:,}"
    seen = [f"No known fault reproduces {which} bytes."]
    if box:
        seen.append(f"The differing elements lie between {box[0]} and {box[1]}.")
    if fractals:
        worst = fractals["worst"][0]
        seen.append(
            f"{fractals['differing']:,} of {fractals['total']:,} fractals differ, most "
            f"of all {worst['fractal']} ({worst['share']:.0%} of its bytes)."
        )
    if cores:
        worst = max(cores, key=lambda core: core["share"])
        who = f"core {worst['core']} ({worst['share']:.0%} of its bytes)"
        if len(cores) > 1:
            who = f"cores {spans(core['core'] for core in cores)}, most of all {who}"
        seen.append(f"They fall to {who}.")
    if nearest and nearest.remaining_bytes < remaining / 2:
        wrong, fault = nearest
        details["nearest"] = {"fault": fault, "remaining_bytes": wrong}
        seen.append(f"The nearest miss is {fault}, which leaves {wrong:,} bytes wrong.")
    return Diagnosis(
        id="unexplained", observation=" ".join(seen), remaining_bytes=remaining, details=details
    )


def _box(left: Remainder) -> list[list[int]] | None:
    """Return the lowest and the highest logical index that differs, on each axis."""
    pair, subject = left.pair, left.subject
    if pair.layout is None or subject.numel != pair.tensor.numel or not pair.counts.data:
        return None
    shape, dtype = subject.shape, subject.dtype
    flips = left.flips
    if flips.size < pair.expected.size:
        flips = np.pad(flips, (0, pair.expected.size - flips.size))
    if not subject.plain:
        stored, flips = flips, np.zeros(dtype.nbytes(subject.numel), np.uint8)
        relayout(stored, subject.layout, flips, dense(shape), dtype)
    whole_bytes = shape[-1] * dtype.bits % 8 == 0
    rows = flips if whole_bytes else unpack(flips, dtype)[: subject.numel]
    rows = rows.reshape(prod(shape[:-1]), -1)
    columns: Array = np.bitwise_or.reduce(rows, axis=0)
    if whole_bytes:
        columns = unpack(columns, dtype)
    hit = np.nonzero(rows.max(axis=1).reshape(shape[:-1] or (1,)))[: len(shape) - 1]
    spread = [*hit, np.flatnonzero(columns)]
    if subject.turned:
        spread[-2:] = spread[-2:][::-1]
    spread = spread[len(spread) - pair.tensor.rank :]
    return [[int(end(axis)) for axis in spread] for end in (np.min, np.max)]


def _per_fractal(left: Remainder) -> dict[str, Any] | None:
    """Count the fractals that differ, and list the worst. None for a tensor that has none."""
    tensor = left.pair.tensor
    size = tensor.dtype.nbytes(prod(tensor.storage_shape[-2:]))
    if not tensor.format.is_nz or len(tensor.storage_shape) < 3 or left.flips.size < size:
        return None
    fractals = left.flips[: left.flips.size // size * size].reshape(-1, size)
    parts = np.array_split(fractals, len(windows(fractals.size)))
    counts = np.concatenate([(part != 0).sum(axis=1, dtype=np.uint32) for part in parts])
    if not counts.any():
        return None
    worst = np.argsort(-counts.astype(np.int64), kind="stable")[:_WORST_FRACTALS]
    return {
        "total": counts.size,
        "differing": int(np.count_nonzero(counts)),
        "worst": [
            {
                "fractal": list(map(int, np.unravel_index(number, tensor.storage_shape[:-2]))),
                "share": round(int(counts[number]) / size, 4),
            }
            for number in worst[counts[worst] > 0]
        ],
    }


def _per_core(left: Remainder) -> list[dict[str, Any]]:
    """Return the share of each core's bytes that differ. For a large tensor it is estimated."""
    writers = left.pair.source.writers
    if writers is None:
        return []
    # The cores are counted from 1 here, so that 0 stands for an unknown writer.
    cores, differs = writers(left.probes).core + 1, left.flips[left.probes] != 0
    hit = np.flatnonzero(np.bincount(np.append(cores[differs], writers(left.sample).core + 1)))
    wrote, wrong = (np.bincount(c, minlength=hit.max() + 1) for c in (cores, cores[differs]))
    return [
        {"core": int(core) - 1, "share": round(int(wrong[core]) / max(1, int(wrote[core])), 4)}
        for core in hit[hit > 0]
    ]
