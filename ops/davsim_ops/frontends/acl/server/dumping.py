"""The configuration file of `aclInit` and `aclmdlSetDump`, and the dump that it switches on."""

import json
import os
from pathlib import Path
from typing import Any

from davsim import DumpWriter, InputError, read_text

from .diagnostics import (
    INVALID_DUMP_CONFIG,
    INVALID_FILE,
    INVALID_PARAM,
    PARSE_FILE,
    REPEAT_FINALIZE,
    REPEAT_INITIALIZE,
    UNINITIALIZE,
    Failure,
    Handlers,
    Log,
    null_argument,
)

_MAX_CONFIG_BYTES = 10 << 20
_CHOICES = {  # The default comes first.
    "dump_op_switch": ("off", "on"),
    "dump_mode": ("output", "input", "all"),
    "dump_data": ("tensor", "stats"),
    "dump_level": ("all", "kernel", "op"),
}
_OTHER_DUMPS = ("dump_scene", "dump_debug")


class Dumping:
    def __init__(self, log: Log) -> None:
        self.writer: DumpWriter | None = None
        """None while nothing is dumped."""
        self.finalized = False
        self._log = log
        self._initialized = self._dump_initialized = False
        self._config: dict[str, Any] | None = None
        self._writers: dict[Path, DumpWriter] = {}  # A folder keeps one numbering of its calls.

    def handlers(self) -> Handlers:
        return {
            "aclInit": self._init,
            "aclFinalize": self._finalize,
            "aclmdlInitDump": self._init_dump,
            "aclmdlSetDump": self._set_dump,
            "aclmdlFinalizeDump": self._finalize_dump,
        }

    def _init(self, folder: list[int], name: list[int]) -> None:
        if self._initialized:
            raise Failure(REPEAT_INITIALIZE, "repeated-init", "aclInit was called before")
        config = _read(_path(folder) / _path(name)) if name else {}
        if self._config not in (None, config):
            message = "the configuration differs from that of this process's first aclInit"
            raise Failure(INVALID_PARAM, "config-changed", message)
        if "dump" in config:
            self._switch(config["dump"], _path(folder))
        self._config, self._initialized, self.finalized = config, True, False

    def _finalize(self) -> None:
        if self.finalized:
            raise Failure(REPEAT_FINALIZE, "repeated-finalize", "aclFinalize was called before")
        self.writer, self.finalized = None, True
        self._initialized = self._dump_initialized = False

    def _init_dump(self) -> None:
        self._dump_initialized = True

    def _set_dump(self, folder: list[int], name: list[int]) -> None:
        self._require_dump_initialized()
        if not name:
            raise null_argument("dumpCfgPath")
        self._switch(_read(_path(folder) / _path(name)).get("dump"), _path(folder))

    def _finalize_dump(self) -> None:
        self._require_dump_initialized()
        self.writer, self._dump_initialized = None, False

    def _require_dump_initialized(self) -> None:
        if not self._dump_initialized:
            raise Failure(UNINITIALIZE, "dump-not-initialized", "aclmdlInitDump must come first")

    def _switch(self, dump: object, folder: Path) -> None:
        if not isinstance(dump, dict):
            raise _invalid('"dump" must be an object')
        others = [key for key in _OTHER_DUMPS if dump.get(key, "off") != "off"]
        if others or not dump:
            return self._switch_off(f'"{others[0]}" is not modelled' if others else "it is empty")
        chosen = {key: dump.get(key, values[0]) for key, values in _CHOICES.items()}
        for key, value in chosen.items():
            if value not in _CHOICES[key]:
                raise _invalid(f"{key} is {value!r:.60}; it must be {' or '.join(_CHOICES[key])}")
        if not isinstance(dump.get("dump_list", []), list):
            raise _invalid("dump_list must be a list")
        path = _dump_path(dump.get("dump_path"), folder)
        if chosen["dump_op_switch"] == "off":
            return self._switch_off('aclnn calls need "dump_op_switch": "on"')
        if chosen["dump_level"] == "op":
            return self._switch_off('aclnn calls need "dump_level": "all" or "kernel"')
        self.writer = self._writers.setdefault(path.resolve(), DumpWriter(path))
        self.writer.configure(chosen["dump_mode"], statistics=chosen["dump_data"] == "stats")

    def _switch_off(self, reason: str) -> None:
        self.writer = None
        self._log.warn("no-dump", f"this dump configuration writes no files: {reason}")


def _path(name: list[int]) -> Path:
    return Path(os.fsdecode(bytes(name)))


def _read(path: Path) -> dict[str, Any]:
    try:
        text = read_text(path, _MAX_CONFIG_BYTES)
    except InputError as error:
        status = PARSE_FILE if os.access(path, os.R_OK) and path.is_file() else INVALID_FILE
        raise Failure(status, "config-file", str(error)) from None
    try:
        config = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise Failure(PARSE_FILE, "config-file", f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise Failure(PARSE_FILE, "config-file", f"{path} must hold a JSON object")
    return config


def _dump_path(name: object, folder: Path) -> Path:
    if not isinstance(name, str) or not name:
        raise _invalid("dump_path is required: the name of an existing folder")
    path = folder / name
    if "\0" in name or not (os.access(path, os.W_OK) and path.is_dir()):
        remote = "; address:path is not modelled" * (":" in name)
        raise _invalid(f"dump_path {name!r:.300} is not an existing, writable folder{remote}")
    return path


def _invalid(message: str) -> Failure:
    return Failure(INVALID_DUMP_CONFIG, "dump-config", message)
