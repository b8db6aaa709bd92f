"""The CSV files in a dump folder: statistics in place of tensors, and mapping.csv."""

import csv
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import BinaryIO

import numpy as np

from davsim.model import DType, Format, InputError, decode, parse_shape, whole_number

from ..record import Origin, StoredTensor, TensorFile
from ..source import Source, checked_shape, known
from ..text import read_text
from .encoding import Payload
from .names import op_name_in, op_type_in, real_name, time_in

_ADVICE = 'statistics only; set "dump_data" to "tensor" in the dump configuration'
_COLUMNS = ("Input/Output", "Index", "Data Size", "Data Type", "Format", "Shape")
_FIGURES = (
    *("Max Value", "Min Value", "Avg Value", "Count"),
    *("Nan Count", "Negative Inf Count", "Positive Inf Count"),
)


def recognises(source: Source) -> bool:
    if source.path.suffix.lower() != ".csv":
        return b"Input/Output,Index," in source.head[:32]
    return "input/output" in source.text().lower() or _is_mapping(source)


def _is_mapping(source: Source) -> bool:
    return source.path.name.lower() == "mapping.csv"


def read(source: Source) -> TensorFile:
    lines = read_text(source.path).splitlines()
    if _is_mapping(source):
        details = {"names": len(set(filter(None, lines)))}
        return TensorFile(path=source.path, kind="name mapping", tensors=(), details=details)
    try:
        tensors = tuple(_tensor(source, row) for row in _rows(lines))
    except KeyError as error:
        raise InputError(f"the statistics have no column {error}") from None
    except (csv.Error, ValueError) as error:
        raise InputError(f"the statistics are damaged: {error!s:.100}") from None
    name = real_name(source.path)
    origin = Origin(
        op_type=op_type_in(name),
        op_name=op_name_in(name),
        time=time_in(name),
    )
    return TensorFile(path=source.path, kind="statistics", tensors=tensors, origin=origin)


def _rows(lines: list[str]) -> Iterator[dict[str, str]]:
    """The rows about tensors, also from a spreadsheet: other separators, titles and totals."""
    start = next((n for n, line in enumerate(lines) if "input/output" in line.lower()), 0)
    separator = max(",;\t", key="".join(lines[start : start + 1]).count)
    table = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    header = [cell.strip().title() for cell in next(table, [])]
    for cells in table:
        row = dict(zip_longest(header, map(str.strip, cells[: len(header)]), fillvalue=""))
        if row[_COLUMNS[0]].lower() in ("input", "output"):
            yield row
        elif row[_COLUMNS[1]].isdecimal() and row[_COLUMNS[0]].lower() != "total":
            raise ValueError(f"{row[_COLUMNS[0]]!r} is neither Input nor Output")


def write_statistics(file: BinaryIO, side: str, payloads: Sequence[Payload]) -> None:
    """What a dump with `"dump_data": "stats"` holds in place of one side's tensors."""
    rows: list[Sequence[object]] = [_COLUMNS + _FIGURES]
    for index, payload in enumerate(payloads):
        tensor, shape = payload.descriptor, "x".join(map(str, payload.descriptor.storage_shape))
        facts = (side.title(), index, payload.data.size, f"DT_{tensor.dtype}", tensor.format, shape)
        rows.append((*facts, *_figures(payload)))
    file.write("".join(",".join(map(str, row)) + "\n" for row in rows).encode())


def _figures(payload: Payload) -> Sequence[object]:
    dtype = payload.descriptor.dtype
    if dtype is not DType.BF16 and (dtype.native is None or dtype.native.kind == "c"):
        return [""] * len(_FIGURES)
    values = decode(payload.data.view(dtype.code_type), dtype)
    with np.errstate(all="ignore"):
        spread = (values.max(), values.min(), values.mean(dtype=np.float64))
    odd = (np.count_nonzero(test(values)) for test in (np.isnan, np.isneginf, np.isposinf))
    return (*(f"{float(each):g}" for each in spread), values.size, *odd)


def _whole(cell: str) -> int:
    return whole_number(cell.removesuffix(".0"))


def _tensor(source: Source, row: dict[str, str]) -> StoredTensor:
    side, index, size, dtype, format, shape = (row[column] for column in _COLUMNS)
    figures = {key: cell for key, cell in row.items() if key and key not in _COLUMNS and cell}
    return StoredTensor(
        name=f"{side.lower()}.{_whole(index)}",
        path=source.path,
        size=_whole(size),
        load=None,
        dtype=known(DType, dtype),
        format=known(Format, format),
        shape=checked_shape(parse_shape(shape)) if shape[:1].isdigit() else None,
        role="input" if side.lower() == "input" else "output",
        note=_ADVICE,
        stated={"statistics": figures},
    )
