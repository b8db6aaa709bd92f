"""A manifest as the expected side of `compare`. Dumped calls find theirs by input digests."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from davsim import (
    Bytes,
    DumpedCall,
    Expected,
    InputError,
    Match,
    Reference,
    Remarks,
    StoredTensor,
    TensorComparison,
    digest,
    dumped_calls,
    file_within,
    not_compared,
    open_file,
    tensor_named,
)

from .manifest import Manifest, ManifestCall, ManifestWeight, is_manifest, read_manifest

_WEIGHT, _SCALE, _OUT_WEIGHT, _OUT_SCALE = "weight", "weightScale", "outWeight", "outWeightScale"


class _Planned(NamedTuple):
    weight: ManifestWeight
    call: ManifestCall

    def label(self, output: str) -> str:
        return f"{self.weight.name}/{self.call.key(output)}"

    def digest_of(self, name: str) -> str | None:
        return tensor.sha256 if (tensor := self.call.inputs.get(name)) else None


def manifest_reference(path: Path, _: object, remarks: Remarks) -> Reference | None:
    if not is_manifest(path):
        return None
    index = _Index(read_manifest(path))
    remarks.warnings += [f"the manifest lacks the weights of {f}" for f in index.manifest.damaged]
    return Reference(
        path=path,
        sizes={
            label: planned.call.outputs[output].descriptor.nbytes
            for label, (planned, output) in index.outputs.items()
        },
        expected=lambda name, _: index.expected(
            *index.outputs[tensor_named(name, index.outputs, path)]
        ),
        pair=index.pair,
    )


class _Index:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        every = [_Planned(weight, call) for weight in manifest.weights for call in weight.calls]
        self.outputs = {each.label(o): (each, o) for each in every for o in each.call.outputs}
        self.by_weight: dict[str | None, list[_Planned]] = {}
        for planned in every:
            if {_OUT_WEIGHT, _OUT_SCALE} <= planned.call.outputs.keys():
                self.by_weight.setdefault(planned.digest_of(_WEIGHT), []).append(planned)
        self.paired: set[str] = set()

    def expected(self, planned: _Planned, output: str) -> Expected:
        """With the saved bytes where there are any, so that a mismatch can be diagnosed."""
        tensor, name = planned.call.outputs[output], planned.weight.file
        file = file_within(self.manifest.path.parent, name) if name else None
        return Expected(
            name=planned.label(output),
            descriptor=tensor.descriptor,
            load=partial(_saved, file, planned.call.key(output), tensor.sha256) if file else None,
            sha256=tensor.sha256,
        )

    def pair(self, path: Path, remarks: Remarks) -> Iterator[Match | TensorComparison]:
        if not path.exists():
            raise InputError(f"{path}: No such file or directory")
        op, seen = self.manifest.header.op, False
        for dumped in dumped_calls(path, remarks):
            if dumped.name == op:
                seen = True
                for file in dumped.files:
                    remarks.note(file)
                for each in self._pair_call(dumped):
                    remarks.incomplete |= isinstance(each, TensorComparison)
                    yield each
        if not seen:
            raise InputError(
                f"{path} holds no dumped call of {op}; for one tensor file, write "
                f"WEIGHT/{_OUT_WEIGHT}={path}"
            )

    def _pair_call(self, dumped: DumpedCall) -> Iterator[Match | TensorComparison]:
        inputs, outputs = dumped.tensors("input")[:2], dumped.tensors("output")[:2]
        if dumped.damage or sum(each.load is not None for each in (*inputs, *outputs)) < 4:
            lack = 'it lacks inputs or outputs: set "dump_mode" to "all" and dump tensors'
            yield not_compared(dumped.label, next(iter(dumped.damage), lack))
            return
        weight, scale = (digest(each.payload()[: each.used_size]) for each in inputs)
        if weight not in self.by_weight:
            reason = "no call of the manifest has this weight: are --tp, --flow and --layout right?"
            yield not_compared(dumped.label, reason)
            return
        planned = max(self.by_weight[weight], key=partial(self._fit, scale, outputs))
        self.paired.add(planned.label(_OUT_WEIGHT))
        for name, actual in zip((_OUT_WEIGHT, _OUT_SCALE), outputs, strict=True):
            expected = self.expected(planned, name)
            wanted = expected.descriptor.format
            if actual.format and actual.format.is_nz != wanted.is_nz:
                reason = (
                    f"the dumped call asks for {actual.format}, and the manifest has {wanted}: "
                    "are --flow, --layout and --nd-mx-scale right?"
                )
                yield not_compared(expected.name, reason)
            elif name == _OUT_SCALE and planned.digest_of(_SCALE) != scale:
                reason = f"the dumped call was given other bytes of {_SCALE} than the manifest's"
                yield not_compared(expected.name, reason)
            else:
                yield Match(expected, actual)

    def _fit(
        self, scale: str, outputs: Sequence[StoredTensor], planned: _Planned
    ) -> tuple[bool, ...]:
        """Weights can have equal bytes. What a call wrote never helps to choose among them."""
        wanted = planned.call.outputs[_OUT_WEIGHT].descriptor
        return (
            planned.digest_of(_SCALE) == scale,
            (wanted.format, wanted.storage_shape) == (outputs[0].format, outputs[0].shape),
            planned.label(_OUT_WEIGHT) not in self.paired,
        )


def _saved(file: Path, key: str, sha256: str) -> Bytes:
    data = open_file(file).tensor(key).payload()
    if digest(data) != sha256:
        raise InputError(f"{file}: {key} is not what the manifest says: run checkpoint again")
    return data
