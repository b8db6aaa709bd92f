"""The CSV files in a dump folder: statistics in place of tensors, and mapping.csv."""

import csv

from davsim.model import DType, Format, InputError, parse_shape

from . import dump_names
from .record import Origin, StoredTensor, TensorFile
from .source import Source, checked_shape, known
from .text import read_text

_ADVICE = 'statistics only; set "dump_data" to "tensor" in the dump configuration'
_COLUMNS = ("Input/Output", "Index", "Data Size", "Data Type", "Format", "Shape")


def recognises(source: Source) -> bool:
    return b"Input/Output,Index," in source.head[:32] or source.path.name == "mapping.csv"


def read(source: Source) -> TensorFile:
    lines = read_text(source.path).splitlines()
    if source.path.name == "mapping.csv":
        details = {"names": len(set(filter(None, lines)))}
        return TensorFile(path=source.path, kind="name mapping", tensors=(), details=details)
    try:
        tensors = tuple(_tensor(source, row) for row in csv.DictReader(lines, restval=""))
    except (csv.Error, KeyError, ValueError) as error:
        raise InputError(f"the statistics are damaged: {error!s:.100}") from None
    name = dump_names.real_name(source.path)
    origin = Origin(
        op_type=dump_names.op_type_in(name),
        op_name=dump_names.op_name_in(name),
        time=dump_names.time_in(name),
    )
    return TensorFile(path=source.path, kind="statistics", tensors=tensors, origin=origin)


def _tensor(source: Source, row: dict[str, str]) -> StoredTensor:
    side, index, size, dtype, format, shape = (row[column] for column in _COLUMNS)
    figures = {key: cell for key, cell in row.items() if key and key not in _COLUMNS and cell}
    return StoredTensor(
        name=f"{side.lower()}.{index}",
        path=source.path,
        size=int(size),
        load=None,
        dtype=known(DType, dtype),
        format=known(Format, format),
        shape=checked_shape(parse_shape(shape)) if shape[:1].isdigit() else None,
        role="input" if side.lower() == "input" else "output",
        note=_ADVICE,
        stated={"statistics": figures},
    )
