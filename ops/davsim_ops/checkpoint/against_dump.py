"""A manifest as the expected side of `compare`: the calls that preparing the model makes."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from davsim import Reference, Remarks, tensor_named

from .expected import shards_of_manifest
from .output.manifest import is_manifest, read_manifest
from .served import study_dump

_ADVICE = "are --tp, --flow, --layout, --nd-mx-scale and --as those of the run?"
_ADVICE_AS_SERVED = "are the model, --tp and --ep those of the run?"


def manifest_reference(path: Path, _: object, remarks: Remarks) -> Reference | None:
    """Open a manifest for `compare`. Gives None for any other file."""
    if not is_manifest(path):
        return None
    manifest = read_manifest(path)
    remarks.warnings += [f"the manifest lacks the weights of {file}" for file in manifest.damaged]
    shards = shards_of_manifest(manifest)
    outputs = {each.name: each for shard in shards for each in shard.compared}
    reference = Reference(
        path=path,
        sizes={name: each.descriptor.nbytes for name, each in outputs.items()},
        expected=lambda name, _: outputs[tensor_named(name, outputs, path)],
        calls=lambda: [shard.call for shard in shards if shard.call.outputs],
        advice=_ADVICE,
    )
    if manifest.header.server is None:
        return reference
    return replace(reference, study=partial(study_dump, shards), advice=_ADVICE_AS_SERVED)
