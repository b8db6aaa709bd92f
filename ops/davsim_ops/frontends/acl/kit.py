"""Writes a kit: cases as one plain aclnn program, for holding the model against a card."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from davsim import (
    Bytes,
    Case,
    Descriptor,
    Device,
    InputError,
    KitFolder,
    Op,
    Ranges,
    Soc,
    Tensor,
    TensorSpec,
    atomic_folder,
    decode,
    find_op,
    unpack,
    writing,
)
from davsim_ops.weight_quant_preprocess.plugins import plugin_entries

from .kit_source import Entry, program
from .signatures import Signature

MAX_CASE_BYTES = 16 << 30

_SOURCE, _SCRIPT, _PROGRAM = "kit.cpp", "build.sh", "kit"
_BUILD = (
    f'"${{CXX:-g++}}" {_SOURCE} -o {_PROGRAM} -I"$ASCEND_HOME_PATH/include" '
    '-I"$ASCEND_HOME_PATH/include/aclnn" -L"$ASCEND_HOME_PATH/lib64" '
    "-lopapi_math -lopapi_nn -lascendcl -lnnopbase"
)
_BUILD_SCRIPT = """\
#!/bin/sh
set -e
: "${ASCEND_HOME_PATH:?source set_env.sh of CANN, or set it to the output of davsim acl-home}"
cd "$(dirname "$0")"
"""


class Kit(msgspec.Struct, frozen=True, kw_only=True):
    """What `write_kit` wrote, and how to build it."""

    path: str
    cases: int
    status_only: int
    """The cases that the model refuses or faults on. The program plans them, and launches none."""
    left_out: dict[str, str]
    """By id, why a case is not in the kit."""
    build: str
    """The command in build.sh, which runs in the kit's folder."""
    warnings: dict[str, str] = {}
    """By id, why a case that is in the kit would prove little."""


def write_kit(cases: Iterable[Case], folder: Path | str) -> Kit:
    """Write the program, its inputs and its build script. `davsim.verify` judges what it saves."""
    folder, kept, left_out = Path(folder), list[tuple[Case, Entry]](), {}
    for case in cases:
        try:
            entry = _entry(case)
        except InputError as error:
            raise InputError(f"{case.where or case.id}: {error}") from None
        if isinstance(entry, str):
            left_out[case.id] = entry
        else:
            kept.append((case, entry))
    if not kept:
        first = next((f": {id}: {why}" for id, why in left_out.items()), "")
        raise InputError(f"no case can go into a kit{first}")
    entries = [entry for _, entry in kept]
    warnings = {case.id: text for case, entry in kept for text in _mostly_nan(case, entry)}
    libraries = {name for entry in entries for name in Signature.of(entry.op).api.libraries}
    build = " ".join([_BUILD, *(f"-l{name}" for name in sorted(libraries))])
    with atomic_folder(folder, _is_unused_kit, "a kit without results") as draft, writing(folder):
        (draft / KitFolder.INPUTS).mkdir()
        lines = [_write_inputs(draft, index, *pair) for index, pair in enumerate(kept)]
        (draft / KitFolder.CASES).write_text("".join(f"{line}\n" for line in lines))
        (draft / _SOURCE).write_text(program(entries))
        (draft / _SCRIPT).write_text(f"{_BUILD_SCRIPT}{build}\n")
        (draft / _SCRIPT).chmod(0o755)
    return Kit(
        path=str(folder),
        cases=len(entries),
        status_only=sum(not entry.launch for entry in entries),
        left_out=left_out,
        build=build,
        warnings=warnings,
    )


def _entry(case: Case) -> Entry | str:
    """The case as the program runs it, or why it cannot."""
    op, soc = find_op(case.op), Soc.named(case.soc)
    call = op.bind(case.descriptors, case.attrs)
    try:
        Signature.of(op)
    except InputError as error:
        return str(error)
    plan = op.prepare(call, soc)
    if plan.not_modelled:
        return f"not modelled: {plan.not_modelled}"
    if plan.runs:  # A card must not be made to write past its tensors.
        steering = [name for name in op.steering if name in call.tensors]
        storages = {name: _storage(case, op, name, call.tensors[name]) for name in steering}
        plan = op.steer(call, plan, storages)
    # The card's CANN may be of either version, so the data must be there if either runs the call.
    versions = ({**call.attrs, flag: not call.attrs[flag]} for flag in op.version_flags)
    launch = plan.runs or any(op.prepare(replace(call, attrs=a), soc).runs for a in versions)
    size = sum(each.nbytes for each in call.tensors.values())
    if launch and size > MAX_CASE_BYTES:
        return f"its tensors take {size:,} bytes, and a kit holds {MAX_CASE_BYTES:,} for a case"
    return Entry(case.id, op, call, plan, launch)


def _mostly_nan(case: Case, entry: Entry) -> Iterator[str]:
    """Warn of a computed output that is mostly NaN or infinite, as almost any kernel gives that."""
    op, call = entry.op, entry.call
    if op.exact or not entry.plan.runs:
        return
    with Device(case.soc) as device:

        def place(name: str, tensor: Descriptor) -> Tensor:
            unwritten = Ranges.span(0, tensor.nbytes if op.writes(name) else 0)
            return device.upload(tensor, _storage(case, op, name, tensor), unwritten)

        for name, output in device.attempt(op, call.arguments, call.attrs, place).outputs.items():
            written = output.raw()[~output.unwritten.mask(output.descriptor.nbytes)]
            finite = np.isfinite(decode(unpack(written, output.dtype), output.dtype))
            if 2 * np.count_nonzero(finite) < finite.size:
                yield f"{1 - finite.mean():.0%} of its {name} is NaN or infinite"


def _storage(case: Case, op: Op, name: str, descriptor: Descriptor) -> Bytes:
    """What a tensor holds before the call."""
    spec = op.arguments(case.tensors)[name]
    given = spec.given_storage() if isinstance(spec, TensorSpec) else None
    return case.generated(name, descriptor.nbytes) if given is None else given


def _write_inputs(folder: Path, index: int, case: Case, entry: Entry) -> str:
    """Write what each storage holds before the call, and return the line of the case file."""
    op, specs = entry.op, entry.op.arguments(case.tensors)
    tensors: dict[str, Any] = dict.fromkeys(entry.call.null_items)
    for name, descriptor in entry.call.tensors.items():
        tensors[name] = msgspec.to_builtins(descriptor)
        if not (entry.launch and descriptor.nbytes):
            continue
        spec = specs[name]
        is_given = isinstance(spec, TensorSpec) and spec.content is not None
        file = KitFolder.input_name(index, name)
        (folder / file).write_bytes(_storage(case, op, name, descriptor).data)
        # An output's generated fill stays out of the case file, and so counts as never written.
        if is_given or not op.writes(name):
            tensors[name]["file"] = file
    attrs = {**entry.call.attrs, **({"soc": case.soc.name} if case.soc else {})}
    line: dict[str, Any] = {"id": case.id, "op": op.name, "tensors": tensors, "attrs": attrs}
    optional = {"expect": _expect(case, entry), "group": case.group}
    return json.dumps(line | {key: value for key, value in optional.items() if value})


def _expect(case: Case, entry: Entry) -> dict[str, Any]:
    """What `verify` must know, and cannot work out from the call."""
    expect: dict[str, Any] = {}
    if not entry.op.exact and (case.expect or {}).get("exact") is True:
        expect["exact"] = True
    # Where the plugin is missing, the model refuses the call, and that is no fault of the card.
    if entry.plan.flow in {each.name for each in plugin_entries()}:
        expect["flow"] = entry.plan.flow
    return expect


def _is_unused_kit(folder: Path) -> bool:
    """Whether a folder holds only a kit, with no results and nothing of the user's to lose."""
    ours = {KitFolder.CASES, KitFolder.INPUTS, _SOURCE, _SCRIPT, _PROGRAM}
    return KitFolder(folder).exists() and {each.name for each in folder.iterdir()} <= ours
