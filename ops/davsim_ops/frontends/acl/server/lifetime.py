"""`aclInit` and `aclFinalize`, and the dump switches between them."""

import os
from pathlib import Path
from typing import Any

from davsim_ops.frontends.dumping import Dumping, read_config

from .diagnostics import (
    INVALID_PARAM,
    REPEAT_FINALIZE,
    REPEAT_INITIALIZE,
    Failure,
    Handlers,
    null_argument,
)


class Lifetime:
    def __init__(self, dumping: Dumping) -> None:
        self.finalized = self._initialized = False
        self._dumping = dumping
        self._config: dict[str, Any] | None = None

    def handlers(self) -> Handlers:
        return {
            "aclInit": self._init,
            "aclFinalize": self._finalize,
            "aclmdlInitDump": self._dumping.init,
            "aclmdlSetDump": self._set_dump,
            "aclmdlFinalizeDump": self._dumping.finalize,
        }

    def _init(self, folder: list[int], name: list[int]) -> None:
        if self._initialized:
            raise Failure(REPEAT_INITIALIZE, "repeated-init", "aclInit was called before")
        config = read_config(_path(folder) / _path(name)) if name else {}
        if self._config not in (None, config):
            message = "the configuration differs from that of this process's first aclInit"
            raise Failure(INVALID_PARAM, "config-changed", message)
        if "dump" in config:
            self._dumping.switch(_path(folder), config["dump"])
        self._config, self._initialized, self.finalized = config, True, False

    def _finalize(self) -> None:
        if self.finalized:
            raise Failure(REPEAT_FINALIZE, "repeated-finalize", "aclFinalize was called before")
        self._initialized, self.finalized = False, True
        self._dumping.stop()

    def _set_dump(self, folder: list[int], name: list[int]) -> None:
        if not name:
            raise null_argument("dumpCfgPath")
        self._dumping.set(_path(folder), _path(name))


def _path(name: list[int]) -> Path:
    return Path(os.fsdecode(bytes(name)))
