"""The .json that the compiler writes beside a kernel, and the dtypes it gives a fault's dump."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from davsim.model import DType, Format, InputError

from ..record import TENSOR_ROLES, Origin, StoredTensor, TensorFile
from ..source import Source, file_within, known, load_json

_KEY = re.compile(r"_(\d{1,20})(?:_mix_ai[cv])?$")
_MOST_JSON_FILES = 256


class Parameter(NamedTuple):
    """One input or output of a kernel, in the file's own words."""

    name: str
    dtype: str
    format: str
    width_only: bool
    """The binary serves every dtype of this one's width."""


class KernelJson(NamedTuple):
    """What davsim uses of a kernel's .json."""

    name: str
    tiling_keys: tuple[int, ...]
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]


def tiling_key_in(symbol: str) -> int | None:
    """The tiling key that ends a kernel's symbol, if there is one."""
    match = _KEY.search(symbol)
    return int(match[1]) if match else None


def parse(document: Any) -> KernelJson | None:
    """Read a JSON document as a kernel's. None if it is something else."""
    if not isinstance(document, dict) or not isinstance(document.get("kernelName"), str):
        return None
    support = next(_objects(document.get("supportInfo")), {})
    symbols = (str(entry.get("kernelName")) for entry in _objects(document.get("kernelList")))
    keys = dict.fromkeys(key for key in map(tiling_key_in, symbols) if key is not None)
    inputs, outputs = (
        tuple(
            Parameter(
                str(entry.get("name")),
                str(entry.get("dtype")),
                str(entry.get("format")),
                entry.get("dtype_match_mode") == "DtypeByte",
            )
            for entry in _objects(support.get(side))
        )
        for side in ("inputs", "outputs")
    )
    return KernelJson(document["kernelName"], tuple(keys), inputs, outputs)


def read(path: Path, document: Any) -> TensorFile | None:
    kernel = parse(document)
    if kernel is None:
        return None
    facts = ("magic", "coreType", "blockDim", "opParaSize", "binFileName")
    details = {key: document[key] for key in facts if isinstance(document.get(key), str | int)}
    for side, parameters in (("inputs", kernel.inputs), ("outputs", kernel.outputs)):
        details[side] = [list(parameter[:3]) for parameter in parameters]
    origin = Origin(kernel=kernel.name, tiling_keys=kernel.tiling_keys)
    return TensorFile(path=path, kind="kernel json", tensors=(), details=details, origin=origin)


def kernel_beside(dump: Source, log: bytes) -> KernelJson | None:
    """The kernel of a brief exception dump: the one that its log names, or else the only one."""
    folder, kernels = dump.path.parent, []
    for path in sorted(folder.glob("*.json"))[:_MOST_JSON_FILES]:
        try:
            if file_within(folder, path.name):
                kernels.append(parse(load_json(Source.of(path))))
        except (InputError, OSError):
            continue
    found = [kernel for kernel in kernels if kernel]
    named = [kernel for kernel in found if kernel.name in log.decode(errors="replace")]
    candidates = named or found
    return candidates[0] if len(candidates) == 1 else None


def labelled(tensors: Sequence[StoredTensor], kernel: KernelJson) -> list[StoredTensor]:
    """Adds directions, dtypes and formats, if the tensors line up with the kernel's parameters."""
    wanted = [("input", p) for p in kernel.inputs] + [("output", p) for p in kernel.outputs]
    places = [i for i, t in enumerate(tensors) if t.role in TENSOR_ROLES]
    result = list(tensors)
    if len(places) != len(wanted):
        return result
    for place, (side, parameter) in zip(places, wanted, strict=True):
        tensor, dtype = tensors[place], known(DType, parameter.dtype)
        if tensor.role not in (side, "tensor"):
            return list(tensors)
        if not dtype or (tensor.shape and dtype.nbytes(prod(tensor.shape)) != tensor.size):
            dtype = None
        result[place] = replace(
            tensor,
            role="input" if side == "input" else "output",
            dtype=tensor.dtype or (None if parameter.width_only else dtype),
            format=tensor.format or known(Format, parameter.format),
            note=tensor.note or f"parameter {parameter.name}, by the kernel's .json",
        )
    return result


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """The objects in a value, where lists may hold nulls and further lists."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield item
        elif isinstance(item, list):
            pending += reversed(item)
