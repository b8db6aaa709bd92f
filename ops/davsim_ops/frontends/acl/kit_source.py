"""The C++ of a kit: tables of its cases, set into kit_runner.cpp."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from davsim import Call, DType, KitFolder, Op, Plan, split_item

from .signatures import C_TYPES, Signature

_PACKAGE = Path(__file__).parent


class Entry(NamedTuple):
    """One case of a kit."""

    id: str
    op: Op
    call: Call
    plan: Plan
    launch: bool
    """False for a call that has no defined result, of which only the status is wanted."""


def program(entries: Sequence[Entry]) -> str:
    ops = list({entry.op.name: entry.op for entry in entries}.values())
    tensors = [tensor for entry in entries for tensor in entry.call.tensors.values()]
    values = [value for entry in entries for value in entry.call.attrs.values()]
    limits = {
        "kMaxNumbers": (len(each) for each in values if isinstance(each, tuple)),
        "kMaxRank": (max(each.rank, len(each.storage_shape)) for each in tensors),
        "kMaxTensors": (len(op.inputs + op.outputs) for op in ops),
        "kMaxAttributes": (len(_attributes(op)) for op in ops),
    }
    headers = dict.fromkeys(Signature.of(op).api.header for op in ops)
    parts = {
        "INCLUDES": [f'#include "{header}"' for header in headers],
        "CONSTANTS": [
            *(f"const size_t {name} = {max([1, *sizes])};" for name, sizes in limits.items()),
            f'const char kCaseFile[] = "{KitFolder.CASES}", kResults[] = "{KitFolder.RESULTS}";',
        ],
        "CASES": [*(line for op in ops for line in _op(op)), *_tables(entries)],
    }
    runner = (_PACKAGE / "kit_runner.cpp").read_text()
    return re.sub(r"//@ (\w+)", lambda mark: "\n".join(parts[mark[1]]), runner)


def _attributes(op: Op) -> list[str]:
    return [name for name, parameter in op.attributes.items() if parameter.in_aclnn]


def _op(op: Op) -> Iterator[str]:
    tensors, attributes = op.inputs + op.outputs, _attributes(op)
    slots = {name: slot for names in (tensors, attributes) for slot, name in enumerate(names)}
    yield f"aclnnStatus plan_{op.name}("
    yield "    Arguments &a, uint64_t *size, aclOpExecutor **executor) {"
    yield f"    return {op.name}GetWorkspaceSize("
    for each in Signature.of(op).parameters:
        yield f"        {C_TYPES[each.kind].in_kit.format(slots[each.name])},  // {each.name}"
    yield "        size, executor);\n}"
    yield f"const Op op_{op.name} = {{\n    plan_{op.name}, {op.name}}};\n"


def _tables(entries: Sequence[Entry]) -> Iterator[str]:
    tensors: list[str] = []
    cases = []
    for index, entry in enumerate(entries):
        values = (entry.call.attrs[name] for name in _attributes(entry.op))
        attributes = f"{{{', '.join(map(_attribute, values))}}}"
        name = re.sub(r"[^A-Za-z0-9.+-]", "_", entry.id[:80])
        cases.append(
            f'    {{"{name}", "{KitFolder.record_name(index)}", &op_{entry.op.name},\n     '
            f"{str(entry.launch).lower()}, {attributes},\n     "
            f"{len(tensors)}, {len(entry.call.arguments)}}},"
        )
        tensors += _tensors(index, entry)
    yield from ("const Tensor kTensors[] = {", *(tensors or ["    {},"]), "};\n")
    yield from ("const Case kCases[] = {", *cases, "};")


def _tensors(index: int, entry: Entry) -> Iterator[str]:
    op = entry.op
    for name, t in op.arguments(entry.call.arguments).items():
        slot = (op.inputs + op.outputs).index(split_item(name)[0])
        if t is None:
            yield f"    {{{slot}, kNull, 0, 0, 0, {{}}, {{}}, 0, {{}}, 0, nullptr, nullptr}},"
            continue
        size = t.nbytes if entry.launch else 0
        before = f'"{KitFolder.input_name(index, name)}"' if size else "nullptr"
        saved = size and op.writes(name)
        after = f'"{KitFolder.output_name(index, name)}"' if saved else "nullptr"
        yield (
            f"    {{{slot}, {t.dtype.number}, {t.format.number}, "
            f"{t.rank}, {len(t.storage_shape)}, {_list(t.shape)}, {_list(t.strides)}, "
            f"{_number(t.offset)}, {_list(t.storage_shape)}, {size},\n     {before}, {after}}},"
        )


def _attribute(value: Any) -> str:
    """The initialiser of an `Attribute`."""
    number, real, text, numbers = 0, 0.0, "nullptr", "{}"
    match value:
        case DType():
            number = value.number
        case str():
            text = '"' + "".join(f"\\{byte:03o}" for byte in value.encode()) + '"'
        case float():
            real = value
        case tuple():
            number, numbers = len(value), _list(value)
        case _:
            number = value
    return f"{{{_number(number)}, {real!r}, {text}, {numbers}}}"


def _number(value: int) -> str:
    return "INT64_MIN" if value == -(2**63) else str(int(value))


def _list(values: Iterable[int]) -> str:
    return f"{{{', '.join(map(_number, values))}}}"
