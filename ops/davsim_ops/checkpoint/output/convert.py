"""Prepares one weight. This is the task that a worker gets; it returns no tensor bytes."""

import os
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256

import numpy as np
from msgspec.structs import replace

from davsim import (
    NEVER_WRITTEN,
    Bytes,
    Call,
    Descriptor,
    InputError,
    Plan,
    digest,
    find_op,
    map_blocks,
)
from davsim_ops.quant.pages import keep_freed_pages
from davsim_ops.trans_quant_param import quant_words

from ..calls import CAST_INPUT, CallShape, case_of, operands_of
from ..pieces import Calls, Piece
from ..stored.headers import changed_files
from .inputs import Loader, Operands, Unconvertible
from .losses import Losses
from .manifest import (
    SCALE,
    WEIGHT,
    Y_SCALE,
    ManifestCall,
    ManifestPart,
    ManifestTensor,
    ManifestWeight,
    row_mark,
)
from .store import Prepared, Store, tensor_file

_Tensors = dict[str, tuple[Descriptor, Bytes]]


@dataclass(frozen=True)
class Converter:
    store: Store
    save: bool
    fit_fp8: bool
    release: str
    """davsim's version, and the op's revision."""

    def __call__(self, calls: Calls) -> tuple[Prepared, bool]:
        """What becomes of the weight, and whether an earlier run had made it."""
        entry = _entry(calls)
        if not calls.verdict.runs:
            return Prepared(entry), False
        self.store.require_shared()
        stamp, saved = self._stamp(calls), dict[str, Bytes]()
        earlier = self.store.finished(entry.name, stamp)
        if earlier:
            # The advice in a violation depends on the rest of the model, so it is not reused.
            weight = replace(earlier.weight, violations=entry.violations)
            return replace(earlier, weight=weight), True
        try:
            _require_unchanged(calls)
            prepared = self._prepared(entry, calls, saved)
            _require_unchanged(calls)  # Otherwise the bytes may have come from either file.
        except Unconvertible as refusal:
            violations = (*entry.violations, refusal.violation)
            return Prepared(replace(entry, violations=violations)), False
        except InputError as error:
            return _failed(entry, calls, str(error)), False
        self.store.keep(prepared, stamp, saved)
        return prepared, False

    def _stamp(self, calls: Calls) -> str:
        """A digest that changes with the weight's files, with the choices and with davsim."""
        facts: list[object] = [self.release, self.save, self.fit_fp8, calls.split]
        facts += [calls.sharded.shapes, [shards.cuts for shards in calls.sharded.parts]]
        facts += [(each.stored_kn, [t.name for t in each.tensors]) for each in calls.weights]
        facts += [(path.name, state) for path, state in calls.states.items()]
        return sha256(repr(facts).encode()).hexdigest()

    def _prepared(self, entry: ManifestWeight, calls: Calls, saved: dict[str, Bytes]) -> Prepared:
        keep_freed_pages(2 * calls.nbytes)  # The next weight then finds its buffers ready.
        loader, made = Loader(calls.route, self.fit_fp8), []
        for piece in calls.pieces():
            call, written = self._call(piece, loader.operands(piece))
            made.append(call)
            if self.save:
                saved |= {call.key(name): data for name, (_, data) in written.items()}
        entry = replace(entry, calls=tuple(made), file=tensor_file(entry.name) if saved else None)
        if not calls.route.mx:
            total = sum(loader.losses.values(), Losses())
            entry = replace(entry, fp8_overflow=total.overflow, flushed=total.flushed)
        return Prepared(entry, dict(loader.losses))

    def _call(self, piece: Piece, operands: Operands) -> tuple[ManifestCall, _Tensors]:
        """One call of the manifest, and all that its matmul needs."""
        route = piece.shape.route
        inputs, outputs = _run(piece, operands)
        weight, scale = operands_of(piece.shape)
        beside: _Tensors = {}
        if not outputs:
            beside[WEIGHT] = weight, operands.weight
        if route.served or not outputs:
            beside[SCALE] = scale, operands.scale
        if not route.mx and (self.save or self.fit_fp8):
            factors = np.ones(piece.shape.n) if operands.factors is None else operands.factors
            words = quant_words(factors.ravel())
            beside[Y_SCALE] = Descriptor.of("UINT64", (1, words.size)), words.view(np.uint8)
        every = inputs | outputs | beside
        digests = map_blocks(digest, [data for _, data in every.values()], operands.weight.size)
        described = {
            name: ManifestTensor(descriptor, found)
            for (name, (descriptor, _)), found in zip(every.items(), digests, strict=True)
        }
        call = ManifestCall(
            rank=piece.rank,
            expert=piece.expert,
            inputs={name: described[name] for name in inputs},
            outputs={name: described[name] for name in outputs},
            beside={name: described[name] for name in beside},
            parts=_parts(piece, operands) if route.served and not route.k_first else (),
        )
        return call, outputs | beside


def _require_unchanged(calls: Calls) -> None:
    changed = changed_files(calls.states)
    if changed:
        raise InputError("; ".join(changed.values()))


def _failed(entry: ManifestWeight, calls: Calls, error: str) -> Prepared:
    for path in calls.states:  # The manifest holds no absolute path.
        error = error.replace(f"{path.parent}{os.sep}", "")
    return Prepared(replace(entry, error=error))


def _entry(calls: Calls) -> ManifestWeight:
    """The manifest's line for a weight, as far as the headers give it."""
    first, whole = calls.grid[0][0], calls.sharded.whole
    case = case_of(whole)
    attrs = case.attrs if case else {}
    return ManifestWeight(
        name=calls.name,
        family=first.family,
        shape=whole.extents if whole.route.mx else first.shape,
        split=calls.split,
        flow=calls.verdict.flow,
        attrs={
            key: value if isinstance(value, int) else str(value) for key, value in attrs.items()
        },
        violations=calls.verdict.violations,
        error=calls.verdict.error if first.error or not calls.verdict.runs else None,
    )


@lru_cache(maxsize=4096)
def _planned(shape: CallShape) -> tuple[Call, Plan] | None:
    """The call that prepares a shard, if it has one, with its kernels."""
    case = case_of(shape)
    if case is None:
        return None
    op = find_op(case.op)
    call = op.bind(case.descriptors, case.attrs)
    return call, op.prepare(call, shape.route.soc)


def _run(piece: Piece, operands: Operands) -> tuple[_Tensors, _Tensors]:
    """Run the kernels of a shard's call. Gives the call's inputs and its outputs.

    The call has been checked, so they work on the mapped file. A `Device` would copy it first.
    """
    planned = _planned(piece.shape)
    if planned is None:
        return {}, {}
    call, plan = planned
    given = {WEIGHT: operands.weight, CAST_INPUT: operands.weight, SCALE: operands.scale}
    storages = {name: given[name] for name in call.tensors if name in given}
    filled = {e.output.tensor: e.output.size for e in plan.launches if e.fills_output}
    for name, tensor in {**call.tensors, **plan.workspace}.items():
        if name not in given:
            storages[name] = np.empty(tensor.nbytes, np.uint8)
            if filled.get(name) != tensor.nbytes:
                storages[name].fill(NEVER_WRITTEN)
    for kernel in plan.launches:
        ranges = [storages[e.tensor][e.start : e.stop] for e in (*kernel.inputs, kernel.output)]
        kernel.run(ranges[:-1], ranges[-1])
    inputs, outputs = {}, {}
    for name, tensor in call.tensors.items():
        if name in given:
            inputs[name] = tensor, storages[name]
        else:
            axis = plan.c0_axes.get(name, tensor.c0_axis)
            outputs[name] = tensor.replace(c0_axis=axis), storages[name]
    return inputs, outputs


def _parts(piece: Piece, operands: Operands) -> tuple[ManifestPart, ...]:
    """The digests of each stored weight's rows, by which `compare` finds a spoilt one."""
    total = piece.shape.n * (piece.shape.experts or 1)
    if operands.weight.size % total:
        return ()
    weight, scale = operands.weight.reshape(total, -1), operands.scale.reshape(total, -1)
    parts, start = [], 0
    for row in piece.sources:
        for expert in row[0].cut.experts:
            for stored, cut in row:
                name = stored.name if stored.experts is None else f"{stored.name}[{expert}]"
                rows = slice(start, start + cut.n)
                marks = (row_mark(weight[at]) for at in (start, start + cut.n // 2, rows.stop - 1))
                digests = digest(weight[rows].ravel()), digest(scale[rows].ravel())
                parts.append(ManifestPart(name, cut.n, *digests, tuple(marks)))
                start = rows.stop
    return tuple(parts)
