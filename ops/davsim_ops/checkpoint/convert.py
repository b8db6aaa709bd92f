"""Preprocesses one weight. This is the task that a worker gets; it returns no tensor bytes."""

import os
from collections import Counter
from dataclasses import dataclass
from hashlib import sha256

from msgspec.structs import replace

from davsim import Bytes, Descriptor, Device, InputError, digest, map_blocks
from davsim_ops.weight_quant_preprocess import WEIGHT_QUANT_PREPROCESS as OP

from .calls import Calls, Piece, case_of
from .inputs import Loader, Unconvertible
from .losses import FLUSHED, OVERFLOW
from .manifest import ManifestCall, ManifestTensor, ManifestWeight
from .store import Store, tensor_file


@dataclass(frozen=True)
class Converter:
    store: Store
    save: bool
    release: str

    def __call__(self, calls: Calls) -> tuple[ManifestWeight, bool]:
        """The weight's line of the manifest, and whether an earlier run had made it."""
        entry = _entry(calls)
        if not calls.runs:
            return entry, False
        self.store.require_shared()
        outputs: dict[str, Bytes] = {}
        try:
            stamp = self._stamp(calls)
            if earlier := self.store.finished(entry.name, stamp):
                return earlier, True
            entry = self._preprocessed(entry, calls, outputs)
        except Unconvertible as refusal:
            entry = replace(entry, violations=(*entry.violations, refusal.violation))
        except InputError as error:
            # The manifest holds no absolute path.
            folder = f"{calls.weight.data.path.parent}{os.sep}"
            return replace(entry, error=str(error).replace(folder, "")), False
        self.store.keep(entry, stamp, outputs)
        return entry, False

    def _stamp(self, calls: Calls) -> str:
        """Changes with the weight's files, with the call and with davsim itself."""
        facts: list[object] = [self.release, OP.revision, self.save, calls.weight.stored_kn]
        facts += [calls.shape, calls.split, calls.ranks]
        for tensor in calls.weight.tensors:
            try:
                status = tensor.path.stat()
            except OSError as error:
                raise InputError(f"{tensor.path}: {error.strerror}") from None
            facts += [tensor.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return sha256(repr(facts).encode()).hexdigest()

    def _preprocessed(
        self, entry: ManifestWeight, calls: Calls, outputs: dict[str, Bytes]
    ) -> ManifestWeight:
        loader, made, losses = Loader(calls), [], Counter[str]()
        for piece in calls.pieces():
            call, written = _call(calls, loader, piece, losses)
            made.append(call)
            if self.save:
                outputs |= {call.key(name): data for name, data in written.items()}
        return replace(
            entry,
            calls=tuple(made),
            file=tensor_file(entry.name) if self.save else None,
            fp8_overflow=None if calls.shape.mx else losses[OVERFLOW],
            flushed=None if calls.shape.mx else losses[FLUSHED],
        )


def _entry(calls: Calls) -> ManifestWeight:
    weight, attrs = calls.weight, case_of(calls.shape).attrs
    return ManifestWeight(
        name=weight.name,
        family=weight.family,
        shape=weight.shape,
        split=calls.split,
        flow=calls.flow,
        attrs={
            key: value if isinstance(value, int) else str(value) for key, value in attrs.items()
        },
        violations=calls.violations,
        error=weight.error,
    )


def _call(
    calls: Calls, loader: Loader, piece: Piece, losses: Counter[str]
) -> tuple[ManifestCall, dict[str, Bytes]]:
    case, storages = case_of(calls.shape), loader.inputs(piece, losses)
    with Device(calls.shape.soc) as device:
        inputs = {
            name: device.upload(descriptor, storages.pop(name))
            for name, descriptor in case.descriptors.items()
            if isinstance(descriptor, Descriptor)
        }
        outcome = device.attempt(OP, {**case.descriptors, **inputs}, case.attrs)
        outcome.raise_unless_run()
    tensors = {**inputs, **outcome.outputs}
    storages = {name: tensor.raw() for name, tensor in tensors.items()}
    digests = map_blocks(digest, list(storages.values()), storages["weight"].size)
    described = {
        name: ManifestTensor(tensor.descriptor, found)
        for (name, tensor), found in zip(tensors.items(), digests, strict=True)
    }
    call = ManifestCall(
        rank=piece.rank,
        expert=piece.expert,
        inputs={name: described[name] for name in inputs},
        outputs={name: described[name] for name in outcome.outputs},
    )
    return call, {name: storages[name] for name in outcome.outputs}
