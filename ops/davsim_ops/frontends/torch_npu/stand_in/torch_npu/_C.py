"""The one private function of `torch_npu` that upstream's tests call."""


def _npu_getOption(name: str) -> bytes | None:
    return b"disable" if name == "ALLOW_INTERNAL_FORMAT" else None
