"""A manifest as the expected side of `compare`: the calls that preparing the model makes."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from davsim import DumpedCall, ExpectedCall, Reference, Remarks, tensor_named
from davsim_ops.npu_format_cast import NPU_FORMAT_CAST
from davsim_ops.weight_quant_preprocess import WEIGHT_QUANT_PREPROCESS

from .expected import Shard, shards_of_manifest
from .output.manifest import Header, is_manifest, read_manifest
from .served import Found, study_dump

_ADVICE = "are --tp, --flow, --layout and --nd-mx-scale those of the run?"
_ADVICE_AS_SERVED = "are the model, --tp and --ep those of the run?"
_FLAGS_FOR = {
    NPU_FORMAT_CAST.name: "make the manifest with --as vllm-ascend",
    WEIGHT_QUANT_PREPROCESS.name: "make the manifest without --as",
}


def manifest_reference(path: Path, _: object, remarks: Remarks) -> Reference | None:
    """Open a manifest for `compare`. Gives None for any other file."""
    if not is_manifest(path):
        return None
    manifest = read_manifest(path)
    remarks.warnings += [f"the manifest lacks the weights of {file}" for file in manifest.damaged]
    shards = shards_of_manifest(manifest)
    outputs = {each.name: each for shard in shards for each in shard.compared}
    is_served = manifest.header.server is not None
    calls = [shard.call for shard in shards]
    return Reference(
        path=path,
        sizes={name: each.descriptor.nbytes for name, each in outputs.items()},
        expected=lambda name, _: outputs[tensor_named(name, outputs, path)],
        calls=lambda: calls,
        advice=_ADVICE_AS_SERVED if is_served else _ADVICE,
        study=partial(_study, manifest.header, shards),
    )


def _study(
    header: Header, shards: Sequence[Shard], dumped: Sequence[DumpedCall], remarks: Remarks
) -> tuple[list[ExpectedCall], list[Found]]:
    """Say so if the run prepared its weights in the other way, and study a served model."""
    ops = {call.name for call in dumped}
    if header.op not in ops:
        for op, advice in _FLAGS_FOR.items():
            if op in ops:
                remarks.leave_open(f"the run prepares its weights with {op}: {advice}")
    if header.server:
        return study_dump(shards, dumped, remarks)
    return [shard.call for shard in shards], []
