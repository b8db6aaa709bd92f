"""davsim's stand-in for CANN's Python module `acl`. Frameworks ask it which chip they run on."""

from davsim_ops.frontends.torch_npu.errors import MissingAttribute, not_modelled

from . import rt as rt


def __getattr__(name: str) -> object:
    raise not_modelled(f"acl.{name}", MissingAttribute)
