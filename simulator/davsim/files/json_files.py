"""JSON files, told apart by their keys."""

import re

from .cann import kernel_json
from .record import TensorFile
from .source import Source, load_json
from .tools import msprobe

_OPENS_OBJECT = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"\w+"\s*:')


def recognises(source: Source) -> bool:
    is_lines = source.path.suffix == ".jsonl"
    return source.path.suffix == ".json" or (
        not is_lines and bool(_OPENS_OBJECT.match(source.head))
    )


def read(source: Source) -> TensorFile:
    document = load_json(source)
    return (
        msprobe.read(source.path, document)
        or kernel_json.read(source.path, document)
        or TensorFile(path=source.path, kind="json", tensors=())
    )
