"""The private functions of `torch_npu` that upstream's tests call."""

_ASCEND_950 = 260


def _npu_getOption(name: str) -> bytes | None:
    """Return an option's value. On the Ascend 950, internal formats are always off."""
    return b"disable" if name == "ALLOW_INTERNAL_FORMAT" else None


def _npu_get_soc_version() -> int:
    """Return `torch_npu`'s number for the chip, which all Ascend 950 parts share."""
    return _ASCEND_950
