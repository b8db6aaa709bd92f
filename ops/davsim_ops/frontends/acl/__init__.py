"""The C and C++ front door: CANN's headers, a shim that marshals, and the process behind it."""

from .home import acl_home
from .kit import Kit, write_kit

__all__ = ["Kit", "acl_home", "write_kit"]
