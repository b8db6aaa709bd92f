"""`acl.rt`. Any function can be imported, and all but `get_device_info` raise when called."""

from davsim_ops.frontends.torch_npu import session
from davsim_ops.frontends.torch_npu.errors import UnmodelledOp, not_modelled

_NPU_ARCH = 601
_SUCCESS = 0


def get_device_info(device_id: int, attr: int) -> tuple[int, int]:
    """Return an attribute of the card and a status. Only 601, the architecture, is modelled."""
    if (device_id, attr) != (0, _NPU_ARCH):
        raise not_modelled(
            f"acl.rt.get_device_info({device_id}, {attr}); only (0, {_NPU_ARCH}) is answered"
        )
    return int(session.device().soc.arch), _SUCCESS


def __getattr__(name: str) -> UnmodelledOp:
    return UnmodelledOp.member("acl.rt", name)
