"""The calls in the files of msprobe, and in those that msaccucmp and ATB write for each tensor."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..calls import DumpedCall
from ..record import StoredTensor, TensorFile

_CONVERTED = re.compile(r"(.*)\.(?:input|output)\.(\d+)(?:\..*)?|(?:in|out)tensor(\d+).*")


def converted_calls(files: Sequence[TensorFile]) -> list[DumpedCall]:
    """The calls among files that belong to no call of an operator dump."""
    calls: dict[tuple[str, str], dict[object, StoredTensor]] = defaultdict(dict)
    converted = []
    for file in files:
        match = _CONVERTED.fullmatch(file.path.stem)
        for tensor in (each for each in file.tensors if each.role in ("input", "output")):
            call = (tensor.stated or {}).get("call")
            if call:
                calls[f"{file.path}:{call}", str(call)][tensor.name] = tensor
            elif match:
                converted.append((int(match[2] or match[3]), len(match[0]), match[1], tensor))
    # Of several conversions of one tensor, that with the shortest name has the device's layout.
    for index, _, name, tensor in sorted(converted, key=lambda each: each[:2]):
        call = re.sub(r"(_L2\.\w+)\.[\d.]+$", r"\1", name or "")
        place = tensor.path.with_name(call) if call else tensor.path.parent.parent
        calls[str(place), place.name].setdefault((tensor.role, index), tensor)
    return [
        DumpedCall(
            name=name,
            label=label,
            files=(TensorFile(path=Path(label), kind="call", tensors=tuple(tensors.values())),),
            is_converted=True,
        )
        for (label, name), tensors in calls.items()
    ]
