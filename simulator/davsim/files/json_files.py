"""JSON files, told apart by their keys."""

import re

from .cann import kernel_json
from .record import TensorFile
from .source import Source, load_json
from .tools import msprobe

_OPENS_OBJECT = re.compile(r'\s*\{\s*"\w+"\s*:', re.ASCII)
_OPENING_BYTES = 256


def recognises(source: Source) -> bool:
    if source.path.suffix in (".json", ".jsonl"):
        return source.path.suffix == ".json"
    return _OPENS_OBJECT.match(source.text(_OPENING_BYTES)) is not None


def read(source: Source) -> TensorFile:
    document = load_json(source)
    return (
        msprobe.read(source.path, document)
        or kernel_json.read(source.path, document)
        or TensorFile(path=source.path, kind="json", tensors=())
    )
