"""CANN's configuration file, and the operator dump that it switches on."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from davsim import DumpWriter, InputError, Refused, read_text

_UNINITIALIZE, _INVALID_FILE, _PARSE_FILE, _INVALID_DUMP_CONFIG = 100001, 100003, 100006, 100009
_MAX_CONFIG_BYTES = 10 << 20
_CHOICES = {  # The default comes first.
    "dump_op_switch": ("off", "on"),
    "dump_mode": ("output", "input", "all"),
    "dump_data": ("tensor", "stats"),
    "dump_level": ("all", "kernel", "op"),
}
_OTHER_DUMPS = ("dump_scene", "dump_debug")


class Dumping:
    """The state of the operator dump, which `aclmdlSetDump` and its neighbours switch.

    Relative paths, those inside the file too, count from the `folder` that a call names.
    """

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self.writer: DumpWriter | None = None
        """None while nothing is dumped."""
        self._warn = warn
        self._initialized = False
        self._writers: dict[Path, DumpWriter] = {}  # A folder keeps one numbering of its calls.

    def init(self) -> None:
        """Allow `set`, as aclmdlInitDump does."""
        self._initialized = True

    def set(self, folder: Path, file: Path) -> None:
        """Switch the dump as a configuration file says, as aclmdlSetDump does."""
        self._require_initialized()
        self.switch(folder, read_config(folder / file).get("dump"))

    def finalize(self) -> None:
        """Stop the dump, as aclmdlFinalizeDump does. `init` must have come first."""
        self._require_initialized()
        self.stop()

    def stop(self) -> None:
        """Stop the dump, whatever its state."""
        self.writer, self._initialized = None, False

    def switch(self, folder: Path, dump: object) -> None:
        """Switch the dump as the "dump" object of a configuration says."""
        if not isinstance(dump, dict):
            raise _invalid('"dump" must be an object')
        others = [key for key in _OTHER_DUMPS if dump.get(key, "off") != "off"]
        if others:
            return self._switch_off(f'"{others[0]}" is not modelled')
        if not dump:
            return self._switch_off("it is empty")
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
        self._warn("no-dump", f"this dump configuration writes no files: {reason}")

    def _require_initialized(self) -> None:
        if not self._initialized:
            message = "aclmdlInitDump, or torch's init_dump, must come first"
            raise Refused(_UNINITIALIZE, "dump-not-initialized", message)


def read_config(path: Path) -> dict[str, Any]:
    """Read CANN's configuration file. Raises `Refused`, with ACL's status, for a bad one."""
    try:
        text = read_text(path, _MAX_CONFIG_BYTES)
    except InputError as error:
        status = _PARSE_FILE if os.access(path, os.R_OK) and path.is_file() else _INVALID_FILE
        raise Refused(status, "config-file", str(error)) from None
    try:
        config = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise Refused(_PARSE_FILE, "config-file", f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise Refused(_PARSE_FILE, "config-file", f"{path} must hold a JSON object")
    return config


def _dump_path(name: object, folder: Path) -> Path:
    if not isinstance(name, str) or not name:
        raise _invalid("dump_path is required: the name of an existing folder")
    path = folder / name
    if "\0" in name or not (os.access(path, os.W_OK) and path.is_dir()):
        remote = "; address:path is not modelled" if ":" in name else ""
        raise _invalid(f"dump_path {name!r:.300} is not an existing, writable folder{remote}")
    return path


def _invalid(message: str) -> Refused:
    return Refused(_INVALID_DUMP_CONFIG, "dump-config", message)
