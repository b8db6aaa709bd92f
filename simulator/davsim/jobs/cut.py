"""Turns one call of a trace, a dump or a kit into a case, with its inputs and its results."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np

from davsim.crosscheck.history import History
from davsim.crosscheck.kit_results import version_with_status
from davsim.crosscheck.names import op_named
from davsim.crosscheck.rebuilt import Options
from davsim.crosscheck.runs.dumps import call_in, dump_options, existing_paths
from davsim.crosscheck.runs.one_call import OneCall, cut_from_dump, cut_from_trace
from davsim.files import Case, KitFolder, SavedCall, TensorSpec, read_cases
from davsim.model import SOCS, Bytes, Descriptor, InputError, Soc
from davsim.runtime import Device, Op, find_op
from davsim.trace import atomic_folder, digest, is_trace, safe_name, writing

from .cases import attempt_case
from .replay import replay
from .run import run_case

_CASE_FILE, _INPUTS, _DUMPED = "case.json", "inputs", "dumped"
_CUT_ID = re.compile(r".*-call-\d+", re.DOTALL)
_MOST_HEX_BYTES = 4 << 20


class Cut(msgspec.Struct, frozen=True, kw_only=True):
    """The case that `cut` wrote, and how it differs from the call that it was cut from."""

    path: str
    """Of the case file."""
    call: int
    op: str
    label: str | None
    files: tuple[str, ...]
    """The tensor files beside it."""
    sha256: dict[str, str]
    """The digest that it expects of each output."""
    notes: tuple[str, ...]
    command: str
    """The command that runs it."""


def cut(
    source: Path | str | Iterable[Path | str],
    call: int | None,
    output: Path | str,
    *,
    soc: Soc | str | None = None,
    op: str | None = None,
    given: Mapping[str, str] | None = None,
    data: bool = True,
) -> Cut:
    """Write one call of a trace, a dump or a kit as `output/case.json`, with its inputs beside it.

    `call` is its number, as `inspect` prints it; None will do where there is only one. The case
    expects what the trace recorded, and otherwise what the model gives. `soc`, `op` and `given` are
    those of `verify`. Without `data` the case has only descriptors, and generated inputs.
    """
    paths, output = existing_paths(source), Path(output)
    whole = [path for path in paths if is_trace(path) or KitFolder(path).exists()]
    if not whole:
        found = cut_from_dump(call_in(paths, call), dump_options(soc, op, given))
        return _write(found, paths[0], output, data)
    path = whole[0]
    kind = "trace" if is_trace(path) else "kit"
    if len(paths) > 1:
        raise InputError(f"{path} is a {kind}, and cut takes a {kind} alone")
    if soc or op or given:
        raise InputError(f"a {kind} describes its calls: leave out --soc, --op and --given")
    if kind == "kit":
        with TemporaryDirectory() as scratch:
            found = _from_kit(KitFolder(path), call, Path(scratch, "trace"))
            return _write(found, path, output, data)
    history = History(path)
    if output.resolve().is_relative_to(history.trace.path.resolve()):
        raise InputError(f"{output} would change {history.trace.path}; write it somewhere else")
    return _write(_from_trace(history, call, data), history.trace.path, output, data)


def _from_trace(history: History, number: int | None, data: bool) -> OneCall:
    found = cut_from_trace(history, number, data)
    if found.verdict == "fault":
        return replace(found, inputs=_steering_inputs(history, found.number))
    return found


def _from_kit(kit: KitFolder, number: int | None, trace: Path) -> OneCall:
    """Run one case of a kit as `verify` does, into `trace`, and add what the card saved for it."""
    cases = read_cases(kit.path / kit.CASES)
    if number is None and len(cases) > 1:
        raise InputError(f"{kit.path} has {len(cases)} cases: pick one with --call")
    number = number or 0
    if not 0 <= number < len(cases):
        raise InputError(f"{kit.path} has no case {number}; it has {len(cases)}, numbered from 0")
    case, saved, dumped = cases[number], SavedCall(), {}
    with suppress(InputError):  # The kit need not have run.
        saved = kit.record(number)
    soc = Soc.named(SOCS.get(saved.soc or "") or case.soc)
    case, _, assumptions = version_with_status(find_op(case.op), case, soc, saved.status)
    run_case(case, trace, soc=soc)
    found = _from_trace(History(trace), 0, data=True)
    for name, result in found.results.items():
        with suppress(InputError):
            dumped[name] = kit.output(number, name, result.size).payload()
    return replace(
        found,
        number=number,
        label=case.id,
        exact_sums=(case.expect or {}).get("exact") is True,
        dumped=dumped,
        notes=(*found.notes, *(f"assumed: {text}" for text in assumptions)),
    )


def _steering_inputs(history: History, number: int) -> dict[str, Bytes]:
    """The inputs whose values may be the cause of a fault. Only a replay has their bytes."""
    call = history.trace.call(number)
    op = op_named(call.record.op)
    if not isinstance(op, Op) or history.trace.header.digest_only:
        return {}
    labels = {name: history.label(call, name) for name in op.steering}
    live = replay(history.trace, until=call.record.step).tensors if labels else {}
    return {name: live[label].raw() for name, label in labels.items() if label in live}


def _without_data(call: OneCall) -> OneCall:
    """Only the inputs that steer the kernels stay, such as a list of sizes."""
    op = op_named(call.op)
    steering = op.steering if isinstance(op, Op) else ()
    inputs = {name: data for name, data in call.inputs.items() if name in steering}
    note = "the inputs are generated, so the case expects no bytes"
    return replace(call, inputs=inputs, before={}, results={}, dumped={}, data_notes=(note,))


def _with_needed_outputs(call: OneCall) -> OneCall:
    """Keep an output's earlier bytes only if some of them show in the result.

    A reused buffer may hold the right result already, and a kernel that wrote nothing would pass.
    So where the call writes, no byte that is kept is the right one.
    """
    if not call.results or not isinstance(op_named(call.op), Op):
        return call
    specs = {
        name: None if tensor is None else TensorSpec(tensor, call.inputs.get(name))
        for name, tensor in call.tensors.items()
    }
    with Device(call.soc) as device:
        outcome = attempt_case(device, Case(id="", op=call.op, tensors=specs, attrs=call.attrs))
    before = dict(call.before)
    for name, tensor in outcome.outputs.items():
        if tensor.unwritten:
            result = call.results[name]
            is_right_already = ~tensor.unwritten.mask(result.size) & (before[name] == result)
            before[name] = np.where(is_right_already, ~result, before[name])
        else:
            del before[name]
    return replace(call, before=before)


def _write(call: OneCall, origin: Path, output: Path, with_data: bool) -> Cut:
    call = _with_needed_outputs(call) if with_data else _without_data(call)
    source = origin.resolve().name
    sha256 = {name: digest(data) for name, data in call.results.items()}
    with atomic_folder(output, _is_earlier_cut, "empty or an earlier cut") as draft:
        with writing(output):
            for name, data in call.dumped.items():
                _save(draft, _DUMPED, name, data)
            case = {
                "id": f"{source}-call-{call.number}",
                "op": call.op,
                "tensors": {name: _tensor(call, name, draft) for name in call.tensors},
                "attrs": _attrs(call),
                "expect": _expect(call, sha256, source),
            }
            (draft / _CASE_FILE).write_text(_readable_json(case))
        notes = call.data_notes + call.notes + _tried(call, draft / _CASE_FILE)
        op = op_named(call.op)
        if isinstance(op, Op) and op.c_api is None:
            notes += (f"{call.op} has no aclnn API, so no kit can run it on a card",)
        elif sha256 and not (call.exact or call.exact_sums):
            notes += ("the result is a reference value: a kit holds a card to its error bound",)
        files = sorted(str(output / path.relative_to(draft)) for path in draft.glob("*/*"))
    command = ["davsim", "run", _as_argument(output / _CASE_FILE)]
    if call.needs_strict:
        command.append("--strict")
    return Cut(
        path=str(output / _CASE_FILE),
        call=call.number,
        op=call.op,
        label=call.label,
        files=tuple(files),
        sha256=sha256,
        notes=notes,
        command=shlex.join(command),
    )


def cut_command(paths: Iterable[Path], number: int, options: Options) -> str:
    """The command that cuts a call from a kit, or from a dump that was read with these options."""
    words = ["davsim", "cut", *map(_as_argument, paths), "--call", str(number)]
    if options.soc:
        words += ["--soc", options.soc.name]
    if options.op:
        words += ["--op", options.op]
    for name, value in options.given.items():
        words += ["--given", f"{name}={value}"]
    return shlex.join([*words, "-o", f"call-{number}"])


def _as_argument(path: Path) -> str:
    """A path that no command takes for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def _save(folder: Path, kind: str, name: str, data: Bytes) -> Path:
    path = folder / kind / safe_name(f"{name}.bin")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data.data)
    return path


def _tensor(call: OneCall, name: str, folder: Path) -> dict[str, Any] | None:
    """A tensor of the case file, without the fields that are at their default. Saves its bytes."""
    tensor = call.tensors[name]
    if tensor is None:
        return None
    usual = msgspec.to_builtins(Descriptor.of(tensor.dtype, tensor.shape))
    fields = {
        key: value
        for key, value in msgspec.to_builtins(tensor).items()
        if key in ("dtype", "shape") or value != usual.get(key)
    }
    data = call.inputs.get(name, call.before.get(name))
    if data is None or not data.size:
        return fields
    path = _save(folder, _INPUTS, name, data)
    return fields | {"file": path.relative_to(folder).as_posix()}


def _attrs(call: OneCall) -> dict[str, object]:
    attrs = {**call.attrs, "soc": call.soc.name}
    if call.soc != Soc.named(call.soc.name):
        attrs["vectorCores"] = call.soc.vector_cores
    return attrs


def _expect(call: OneCall, sha256: Mapping[str, str], source: str) -> dict[str, object] | None:
    if not call.expect:
        return None
    origin = f"call {call.number} of {source}"
    if call.label:
        origin += f" ({call.label})"
    expect = {"origin": origin, **call.expect}
    if sha256:
        expect["sha256"] = sha256
    first = next(iter(call.results.values()), None)
    if call.exact or first is None:
        return expect
    if call.exact_sums:
        expect["exact"] = True
    elif first.size <= _MOST_HEX_BYTES:
        # Another machine may sum in another order, and a digest allows for no rounding.
        expect |= {"exact": False, "hex": first.data.hex()}
    return expect


def _readable_json(case: Mapping[str, Any]) -> str:
    """JSON with a line for each key of the case, and for each of its tensors and expectations."""
    lines = []
    for key, value in case.items():
        text = json.dumps(value)
        if key in ("tensors", "expect") and value:
            rows = (f"\n  {json.dumps(name)}: {json.dumps(each)}" for name, each in value.items())
            text = "{" + ",".join(rows) + "\n }"
        lines.append(f' "{key}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _tried(call: OneCall, path: Path) -> tuple[str, ...]:
    """Run the case as written. Raises if it is not the call, and else returns any notes."""
    if not isinstance(op_named(call.op), Op):
        return (f"no installed plugin has {call.op}, so the case was not tried",)
    if call.verdict == "error":
        return ()
    (case,) = read_cases(path)
    result = run_case(case, strict=call.needs_strict)
    if call.verdict == "fault" and not result.fault:
        raise InputError(
            f"call {call.number} cannot be cut: its fault comes from where its tensors lay, or "
            "from data that the trace lacks, and the case runs without one"
        )
    problems = list(result.unmet or ())
    if result.fault and call.verdict != "fault":
        problems.insert(0, result.fault)
    if problems and call.shares_memory and call.results:
        raise InputError(
            f"call {call.number} cannot be cut: its result depends on its tensors sharing memory, "
            f"which a case cannot say ({problems[0]})"
        )
    return tuple(f"this davsim fails the case: {problem}" for problem in problems)


def _is_earlier_cut(folder: Path) -> bool:
    """Anything else in there is the user's, and replacing the folder would lose it."""
    try:
        case = json.loads((folder / _CASE_FILE).read_bytes())
        ours = {_CASE_FILE, _INPUTS, _DUMPED}
        for name in case["tensors"]:
            ours |= {f"{kind}/{safe_name(f'{name}.bin')}" for kind in (_INPUTS, _DUMPED)}
        is_cut = bool(_CUT_ID.fullmatch(case["id"]))
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False
    return is_cut and all(path.relative_to(folder).as_posix() in ours for path in folder.rglob("*"))
