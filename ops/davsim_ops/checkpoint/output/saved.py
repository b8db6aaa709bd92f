"""Reads the tensors that `--save-tensors` wrote."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from davsim import (
    Bytes,
    Descriptor,
    Device,
    InputError,
    Layout,
    Tensor,
    digest,
    file_within,
    open_file,
    tensor_named,
)
from davsim_ops.trans_quant_param import quant_words

from ..calls import CAST_OUTPUT
from ..stored.families import E8M0
from .manifest import (
    OUT_SCALE,
    OUT_WEIGHT,
    SCALE,
    WEIGHT,
    Y_SCALE,
    Manifest,
    ManifestCall,
    ManifestWeight,
    read_manifest,
)


@dataclass(frozen=True)
class LoadedWeight:
    """A saved weight as its matmul takes it: [K, N], or [E, K, N] for a stack."""

    weight: Tensor
    scale: Tensor
    y_scale: Tensor | None
    """For T-CG."""


def load_weight(
    device: Device,
    manifest: Manifest | Path | str,
    name: str,
    *,
    rank: int | None = None,
    expert: int | None = None,
) -> LoadedWeight:
    """Put a weight that `checkpoint --save-tensors` wrote on a device, with its descriptors.

    `manifest` is the output folder, or what `read_manifest` gave for it. `rank` picks the shard
    of a split weight, and `expert` that of a T-CG stack. An MX scale comes in ND, which the matmul
    reads. Raises `InputError` if the bytes are not those of the manifest.
    """
    if not isinstance(manifest, Manifest):
        manifest = read_manifest(manifest)
    weights = {weight.name: weight for weight in manifest.weights}
    line = weights[tensor_named(name, weights, manifest.path)]
    call = _call_of(line, rank, expert)
    if line.file is None:
        raise InputError(f"{manifest.path} has only digests: run checkpoint with --save-tensors")
    tensors = {}
    for key, tensor in call.made.items():
        descriptor, data = tensor.descriptor, saved_bytes(manifest, line, call, key)
        if key == OUT_SCALE and descriptor.format.private:
            plain = call.inputs[SCALE].descriptor
            descriptor, data = plain, relaid(data, descriptor, plain)
        tensors[key] = device.upload(descriptor, data)
    if CAST_OUTPUT in tensors:  # A server casts FP4 with K last, and then turns the view.
        weight = tensors[CAST_OUTPUT]
        weight = weight.T if weight.dtype.bits == 4 else weight
    else:
        weight = tensors[OUT_WEIGHT if OUT_WEIGHT in tensors else WEIGHT]
    scale = tensors[OUT_SCALE if OUT_SCALE in tensors else SCALE]
    y_scale = tensors.get(Y_SCALE)
    if y_scale is None and scale.dtype is not E8M0:  # Not every manifest has one. It is then 1.
        y_scale = device.tensor(quant_words(np.ones(weight.shape[-1])).reshape(1, -1))
    return LoadedWeight(weight, scale, y_scale)


def _call_of(weight: ManifestWeight, rank: int | None, expert: int | None) -> ManifestCall:
    """A weight that is not split serves every rank."""
    if not weight.calls:
        reason = weight.error or ", ".join(each.rule for each in weight.violations)
        raise InputError(f"{weight.name} was not prepared: {reason}")
    fitting = [
        call
        for call in weight.calls
        if call.expert == expert and (rank is None or call.rank in (None, rank))
    ]
    if len(fitting) != 1:
        first, last = (call.key("").rstrip("/") for call in (weight.calls[0], weight.calls[-1]))
        has = f"{first} to {last}" if first != last else first or "one call, with no expert"
        raise InputError(f"{weight.name} has {has}: rank={rank}, expert={expert} does not pick one")
    return fitting[0]


def saved_bytes(manifest: Manifest, weight: ManifestWeight, call: ManifestCall, name: str) -> Bytes:
    """The storage of a saved tensor, checked against its digest."""
    file = file_within(manifest.path.parent, weight.file or "")
    if file is None:
        raise InputError(f"{manifest.path}: {weight.file} is missing: run checkpoint again")
    data = open_file(file).tensor(call.key(name)).payload()
    if digest(data) != call.made[name].sha256:
        raise InputError(
            f"{file}: {call.key(name)} is not what the manifest says: run checkpoint again"
        )
    return data


def relaid(data: Bytes, stored: Descriptor, wanted: Descriptor) -> Bytes:
    """The storage of the same elements in another layout."""
    codes = Layout.of(stored).read(data, stored.dtype)
    return Layout.of(wanted).write(codes.reshape(wanted.shape), wanted.dtype, wanted.storage_numel)
