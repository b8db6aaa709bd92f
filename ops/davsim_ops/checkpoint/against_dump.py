"""A manifest as the expected side of `compare`: the calls that preprocessing the model makes."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from davsim import (
    Bytes,
    Descriptor,
    Expected,
    ExpectedCall,
    InputError,
    Layout,
    Reference,
    Remarks,
    digest,
    file_within,
    open_file,
    tensor_named,
)

from .manifest import (
    Manifest,
    ManifestCall,
    ManifestTensor,
    ManifestWeight,
    is_manifest,
    read_manifest,
)

_OUTPUT_OF = {"weight": "outWeight", "weightScale": "outWeightScale"}


def manifest_reference(path: Path, _: object, remarks: Remarks) -> Reference | None:
    if not is_manifest(path):
        return None
    manifest = read_manifest(path)
    remarks.warnings += [f"the manifest lacks the weights of {file}" for file in manifest.damaged]
    calls = [_call(manifest, weight, call) for weight in manifest.weights for call in weight.calls]
    outputs = {each.name: each for call in calls for each in call.outputs.values()}
    return Reference(
        path=path,
        sizes={name: each.descriptor.nbytes for name, each in outputs.items()},
        expected=lambda name, _: outputs[tensor_named(name, outputs, path)],
        calls=lambda: calls,
        advice="are --tp, --flow, --layout and --nd-mx-scale those of the run?",
    )


def _call(manifest: Manifest, weight: ManifestWeight, call: ManifestCall) -> ExpectedCall:
    """With the saved bytes where there are any, so that a mismatch can be diagnosed."""
    file = file_within(manifest.path.parent, weight.file) if weight.file else None

    def by_digest(name: str, tensor: ManifestTensor) -> Expected:
        label = f"{weight.name}/{call.key(name)}"
        return Expected(name=label, descriptor=tensor.descriptor, load=None, sha256=tensor.sha256)

    inputs = {name: by_digest(name, tensor) for name, tensor in call.inputs.items()}
    outputs = {name: by_digest(name, tensor) for name, tensor in call.outputs.items()}
    if file:
        for name, tensor in call.outputs.items():
            load = partial(_saved, file, call.key(name), tensor.sha256)
            outputs[name] = replace(outputs[name], load=load)
        for name, tensor in call.inputs.items():
            if output := outputs.get(_OUTPUT_OF.get(name, "")):
                derive = partial(_as_given, output, tensor.descriptor)
                inputs[name] = replace(inputs[name], derive=derive)
    return ExpectedCall(
        op=manifest.header.op,
        label=f"{weight.name}/{call.key('')}".rstrip("/"),
        inputs=inputs,
        outputs=outputs,
        digests=frozenset(tensor.sha256 for tensor in call.inputs.values()),
        group=weight.name,
    )


def _as_given(output: Expected, given: Descriptor) -> Bytes:
    """An input's storage, from the output that has its elements in another layout."""
    assert output.load is not None
    codes = Layout.of(output.descriptor).read(output.load(), output.descriptor.dtype)
    return Layout.of(given).write(codes.reshape(given.shape), given.dtype, given.storage_numel)


def _saved(file: Path, key: str, sha256: str) -> Bytes:
    data = open_file(file).tensor(key).payload()
    if digest(data) != sha256:
        raise InputError(f"{file}: {key} is not what the manifest says: run checkpoint again")
    return data
