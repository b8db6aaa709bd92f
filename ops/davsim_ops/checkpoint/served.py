"""Studies the dump of a served model: which shard each call has, and what the loader spoilt.

A cast has one input, so a spoilt weight shares no digest with the manifest. It is found by the
rows that are still right, or by the scale that its matmul reads with it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

from davsim import (
    Array,
    Bytes,
    Descriptor,
    DumpedCall,
    Expected,
    ExpectedCall,
    Match,
    Remarks,
    StoredTensor,
    TensorComparison,
    digest,
)
from davsim_ops.grouped_matmul import GROUPED_MATMUL_WEIGHT_NZ
from davsim_ops.npu_format_cast import NPU_FORMAT_CAST
from davsim_ops.quant_batch_matmul_v4.modes import V5, WEIGHT_NZ

from .calls import CAST_INPUT, CAST_OUTPUT
from .expected import Shard
from .output.manifest import SCALE, WEIGHT, row_mark
from .stored.families import E8M0, FP4, FP8

Found = Match | TensorComparison

_WEIGHT_SCALE = {WEIGHT_NZ: 1, V5: 1, GROUPED_MATMUL_WEIGHT_NZ.name: 0}
"""For each matmul, which of its two E8M0 inputs is the weight's."""
_MOST_PARTS = 8
_ANOTHER, _REORDERED = "another-tensor", "parts-reordered"
_CHECK = {
    _ANOTHER: "check the index of the layer, the expert or the rank by which it is picked",
    _REORDERED: "check the order in which the parts are joined, and the experts stacked",
}


class _Seen(NamedTuple):
    """A dumped tensor, with its digest."""

    stored: StoredTensor
    sha256: str

    @property
    def data(self) -> Bytes:
        return self.stored.payload()[: self.stored.used_size]


class _Matmul(NamedTuple):
    call: DumpedCall
    weight: _Seen
    scale: _Seen


def study_dump(
    shards: Sequence[Shard], dumped: Sequence[DumpedCall], remarks: Remarks
) -> tuple[list[ExpectedCall], list[Found]]:
    """The casts to expect, each known by its spoilt input too, and the other tensors to compare."""
    study = _Study(shards, dumped, remarks)
    found = [*study.spoilt_casts(), *study.operands()]
    study.note_scope()
    calls = [
        replace(shard.call, digests=shard.call.digests | study.spoilt[shard]) for shard in shards
    ]
    return calls, found


def _weight_of(shard: Shard) -> Expected:
    """The weight as the matmul reads it."""
    return shard.call.outputs.get(CAST_OUTPUT) or shard.beside[WEIGHT]


def _inputs_of(call: DumpedCall) -> list[_Seen]:
    """A call's inputs, or none unless all have their bytes."""
    stored = call.sides()[0]
    if len(stored) != len(call.input_digests):
        return []
    return [_Seen(*pair) for pair in zip(stored, call.input_digests, strict=True)]


class _Study:
    def __init__(
        self, shards: Sequence[Shard], dumped: Sequence[DumpedCall], remarks: Remarks
    ) -> None:
        self.shards, self.remarks = shards, remarks
        self.spoilt: dict[Shard, set[str]] = defaultdict(set)
        """The digests of the wrong inputs that a shard's cast was fed."""
        self.having: dict[str | None, list[Shard]] = defaultdict(list)
        """By the digest of a cast's input, of a matmul's weight, or of its scale."""
        for shard in shards:
            for each in {e.sha256 for e in (*shard.call.inputs.values(), *shard.compared)}:
                self.having[each].append(shard)
        self.casts = [call for call in dumped if call.name == NPU_FORMAT_CAST.name]
        self.matmuls = list(self._matmuls(dumped))
        self.held: dict[Path, list[Sequence[Shard]]] = defaultdict(list)
        """For each device, what its calls had. Shards with the same bytes go together."""
        self.cast_to: dict[str, Sequence[Shard]] = {}
        """By the digest of a dumped cast's output, which is judged with its cast."""
        for call in self.casts:
            for seen in _inputs_of(call)[:1]:
                self._note_cast(call, self.having.get(seen.sha256, []))

    def _matmuls(self, dumped: Sequence[DumpedCall]) -> Iterator[_Matmul]:
        """The MX matmuls. Each takes x and then its weight, and has two E8M0 scales."""
        for call in dumped:
            if call.name not in _WEIGHT_SCALE:
                continue
            inputs = _inputs_of(call)
            scales = [each for each in inputs if each.stored.dtype is E8M0]
            codes = [each for each in inputs if each.stored.dtype in (FP4, *FP8)]
            if len(scales) == len(codes) == 2:
                yield _Matmul(call, codes[1], scales[_WEIGHT_SCALE[call.name]])
            elif scales or not inputs:
                self.remarks.leave_open(f"{call.label} does not show one weight and its scale")

    def _note_cast(self, call: DumpedCall, shards: Sequence[Shard]) -> None:
        if shards:
            self.held[call.device].append(shards)
            self.cast_to |= dict.fromkeys(call.output_digests, shards)

    def spoilt_casts(self) -> Iterator[Found]:
        """Give each cast of unknown bytes its shard, and compare the parts of its input."""
        scale_with = {matmul.weight.sha256: matmul.scale for matmul in self.matmuls}
        present = {shard for held in self.held.values() for alike in held for shard in alike}
        for call in self.casts:
            seen = next(iter(_inputs_of(call)), None)
            if seen is None or seen.sha256 in self.having:
                continue
            fitting = self._by_shape.get(seen.stored.element_shape or (), [])
            absent = [shard for shard in fitting if shard not in present]
            scales = [scale_with[each] for each in call.output_digests if each in scale_with]
            votes = self._votes_by_rows(seen, fitting) or self._vote_by_scale(scales, absent)
            if not votes:
                self._guess(call, absent)
                continue
            # One that the dump lacks is likelier than one that it has already.
            shard = max(votes, key=lambda each: (votes[each], each not in present))
            self.spoilt[shard].add(seen.sha256)
            self._note_cast(call, [shard])
            yield from self._parts(shard, shard.call.inputs[CAST_INPUT], seen)

    def _vote_by_scale(self, scales: Sequence[_Seen], absent: Sequence[Shard]) -> Counter[Shard]:
        """A vote for the one shard whose scale a matmul reads with the cast's output."""
        digests = {scale.sha256 for scale in scales}
        owners = [shard for shard in absent if shard.beside[SCALE].sha256 in digests]
        return Counter(owners if len(owners) == 1 else ())

    def _guess(self, call: DumpedCall, absent: Sequence[Shard]) -> None:
        if len(absent) == 1:
            self.remarks.warnings.append(
                f"{call.label} may be {absent[0].call.label}, which is the only weight of its "
                "shape that the dump lacks"
            )

    @cached_property
    def _by_shape(self) -> dict[tuple[int, ...], list[Shard]]:
        found = defaultdict(list)
        for shard in self.shards:
            for tensor in shard.call.inputs.values():
                found[tensor.descriptor.shape].append(shard)
        return found

    def _votes_by_rows(self, seen: _Seen, fitting: Sequence[Shard]) -> Counter[Shard]:
        """For each shard, how many of its marked rows a tensor has, wherever they lie."""
        fitting = [shard for shard in fitting if shard.parts]
        rows = _rows_of(fitting[0], seen.data) if fitting else None
        if rows is None:
            return Counter()
        # A row of one byte, such as zeros, is nobody's in particular.
        marks = {row_mark(rows[at]) for at in (rows.min(1) != rows.max(1)).nonzero()[0]}
        return Counter(
            shard for shard in fitting for part in shard.parts for e in part.marks if e in marks
        )

    def operands(self) -> Iterator[Found]:
        """Hold each matmul's weight and scale against those of its shard, once for each pair."""
        done = set()
        for matmul in self.matmuls:
            call, weight, scale = matmul
            if (call.device, weight.sha256, scale.sha256) in done:
                continue
            done.add((call.device, weight.sha256, scale.sha256))
            alike = self._meant_by(matmul)
            if not alike:
                self.remarks.leave_open(f"{call.label} reads a weight that the manifest lacks")
                continue
            self.held[call.device].append(alike)
            shard, notes = alike[0], (f"from {call.label}",)
            if shard not in self.cast_to.get(weight.sha256, ()):
                yield self._compared(_weight_of(shard), weight, notes)
            if WEIGHT in shard.beside:
                yield from self._parts(shard, shard.beside[WEIGHT], weight)
            yield self._compared(shard.beside[SCALE], scale, notes)
            yield from self._parts(shard, shard.beside[SCALE], scale)

    def _meant_by(self, matmul: _Matmul) -> list[Shard]:
        """The shard that a matmul should have read, with any others of the same bytes."""
        _, weight, scale = matmul
        by_weight, by_scale = (
            [
                each
                for each in found
                if _weight_of(each).descriptor.nbytes == weight.stored.used_size
            ]
            for found in (
                self.cast_to.get(weight.sha256) or self.having.get(weight.sha256, []),
                self.having.get(scale.sha256, []),
            )
        )
        by_both = [shard for shard in by_weight if shard in by_scale]
        if by_both or len(by_scale) != 1:
            return by_both or by_weight
        # The two disagree. The weight is the wrong one if its own scale is read by another call,
        # and no call reads the weight that belongs to this scale.
        has_own_reader = all(shard.beside[SCALE].sha256 in self._read for shard in by_weight)
        is_unread = _weight_of(by_scale[0]).sha256 not in self._read
        return by_scale if not by_weight or (has_own_reader and is_unread) else by_weight

    @cached_property
    def _read(self) -> set[str]:
        """The digests of the weights and scales that the matmuls read."""
        return {seen.sha256 for each in self.matmuls for seen in (each.weight, each.scale)}

    def _compared(self, expected: Expected, seen: _Seen, notes: tuple[str, ...]) -> Found:
        others = self.having.get(seen.sha256)
        if others and seen.sha256 != expected.sha256:
            whose = f"the bytes are those of {others[0].call.label}"
            return _misplaced(expected.name, _ANOTHER, whose, notes)
        return Match(expected, seen.stored, notes=notes)

    @cached_property
    def _part_names(self) -> dict[str, str]:
        """The name of each part, by the digest of its rows and by that of their scales."""
        return {
            sha256: _part_label(shard, part.name)
            for shard in self.shards
            for part in shard.parts
            for sha256 in (part.sha256, part.scale_sha256)
        }

    def _parts(self, shard: Shard, whole: Expected, seen: _Seen) -> list[Found]:
        """Compare the stored weights in a fused tensor, if some are right or only misplaced."""
        is_wrong = seen.sha256 != whole.sha256 and seen.sha256 not in self.having
        if not is_wrong or len(shard.parts) < 2 or seen.stored.used_size != whole.descriptor.nbytes:
            return []
        found = list(self._wrong_parts(shard, whole, seen))
        if len(found) == len(shard.parts) and all(isinstance(each, Match) for each in found):
            return []  # The whole tensor's fault says it all.
        return found[:_MOST_PARTS]

    def _wrong_parts(self, shard: Shard, whole: Expected, seen: _Seen) -> Iterator[Found]:
        rows, is_scale = _rows_of(shard, seen.data), whole.descriptor.dtype is E8M0
        if rows is None:
            return
        sizes = [part.rows for part in shard.parts]
        starts = [0, *accumulate(sizes)]
        own = [
            digest(rows[at : at + size].ravel()) for at, size in zip(starts, sizes, strict=False)
        ]
        place_of = dict(zip(own, starts, strict=False))
        if len(set(sizes)) > 1:  # Query, key and value rows in another order start elsewhere.
            for size in set(sizes):
                for at in {0, len(rows) - size, *sizes}:
                    place_of[digest(rows[at : at + size].ravel())] = at
        right = _RightRows(shard, whole)
        for part, start, found in zip(shard.parts, starts, own, strict=False):
            wanted = part.scale_sha256 if is_scale else part.sha256
            name = _part_label(shard, part.name) + (f"/{SCALE}" if is_scale else "")
            notes = (f"its place is rows {start} to {start + part.rows - 1} of {whole.name}",)
            if found == wanted:
                continue
            if wanted in place_of:
                yield _misplaced(name, _REORDERED, f"it starts at row {place_of[wanted]}", notes)
            elif found in self._part_names:
                whose = f"the bytes are those of {self._part_names[found]}"
                yield _misplaced(name, _ANOTHER, whose, notes)
            else:
                span = slice(start, start + part.rows)
                yield _part_match(name, wanted, right, span, rows, seen.stored, notes)

    def note_scope(self) -> None:
        """Leave the verdict open where ranks are mixed up, or a matmul's shards are missing."""
        present = {shard for held in self.held.values() for alike in held for shard in alike}
        touched = {shard.call.group for shard in present}
        cast = {shard.call.group for alike in self.cast_to.values() for shard in alike}
        missing = (e for e in self.shards if e.call.group in touched - cast and e not in present)
        for shard in islice(missing, _MOST_PARTS):
            self.remarks.leave_open(f"{shard.call.label} is not in the dump")
        if self.casts and not self.matmuls:
            self.remarks.warnings.append(
                "no scale is compared: only a matmul reads one, so dump a forward pass too"
            )
        for device, held in self.held.items():
            stray = _of_another_rank(held)
            if stray:
                self.remarks.leave_open(
                    f"{device} has {stray.call.label}, and another rank's shards of other weights"
                )


def _of_another_rank(held: Sequence[Sequence[Shard]]) -> Shard | None:
    """Find a weight of which a device lacks its usual rank's shard, and has another one."""
    split = list({tuple(alike): None for alike in held if alike[0].rank is not None})
    counts = Counter(rank for alike in split for rank in {shard.rank for shard in alike})
    if not counts:
        return None
    usual = counts.most_common(1)[0][0]
    own = {shard.call.group for alike in split for shard in alike if shard.rank == usual}
    strays = (alike[0] for alike in split if own.isdisjoint(e.call.group for e in alike))
    return next(strays, None)


def _rows_of(shard: Shard, data: Bytes) -> Array | None:
    count = sum(part.rows for part in shard.parts)
    return data.reshape(count, -1) if data.size and data.size % count == 0 else None


def _part_label(shard: Shard, name: str) -> str:
    return name if shard.rank is None else f"{name}/rank{shard.rank}"


def _misplaced(name: str, fault: str, observation: str, notes: tuple[str, ...]) -> TensorComparison:
    """A difference that digests alone explain."""
    said = f"{fault}: {observation}; {_CHECK[fault]}"
    return TensorComparison(
        name=name, verdict="different", basis="digest", faults=(fault,), notes=(said, *notes)
    )


class _RightRows:
    """The rows that a fused tensor should have, from the saved tensors. They are read once."""

    def __init__(self, shard: Shard, whole: Expected) -> None:
        self.shard, self.dtype, self.load = (
            shard,
            whole.descriptor.dtype,
            whole.load or whole.derive,
        )

    @cached_property
    def rows(self) -> Array | None:
        return _rows_of(self.shard, self.load()) if self.load else None


def _part_match(
    name: str,
    sha256: str,
    right: _RightRows,
    span: slice,
    rows: Array,
    stored: StoredTensor,
    notes: tuple[str, ...],
) -> Match:
    data = rows[span].ravel()
    shape = (len(rows[span]), rows.shape[1] * 8 // right.dtype.bits)
    load = None if right.rows is None else right.rows[span].ravel
    expected = Expected(
        name=name, descriptor=Descriptor.of(right.dtype, shape), load=load, sha256=sha256
    )
    actual = StoredTensor(
        name=name, path=stored.path, size=data.size, load=data.view, dtype=right.dtype, shape=shape
    )
    return Match(expected, actual, notes=notes)
