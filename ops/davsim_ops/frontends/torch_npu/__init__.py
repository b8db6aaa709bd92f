"""PyTorch on the simulator: a stand-in `torch_npu`, whose tensors lie in simulator GM.

Importing this package loads neither torch nor the stand-in. `install` and `davsim python` do.
"""

from .api import install, raw_bytes
from .errors import AclnnError, PackingWarning

__all__ = ["AclnnError", "PackingWarning", "install", "raw_bytes"]
