"""The backend rests on private parts of torch, which any release may change."""

from functools import reduce
from types import ModuleType

from davsim import InputError

from .errors import warn

TESTED = "2.13.0"

_PRIVATE_PARTS = (
    "utils.backend_registration._setup_privateuseone_for_python_backend",
    "_C._acc.create_empty_tensor",
    "_C._construct_storage_from_data_pointer",
    "_C._should_allow_numbers_as_tensors",
    "UntypedStorage._swap_data_ptr_",
    "_tensor_str._tensor_str",
    "float4_e2m1fn_x2",
)


def check(torch: ModuleType) -> None:
    """Refuse a torch that lacks one of them, and warn of one that may have changed them."""
    found = str(torch.__version__)
    advice = f"davsim's torch_npu is tested with torch {TESTED}: pip install torch=={TESTED}"
    for part in _PRIVATE_PARTS:
        try:
            reduce(getattr, part.split("."), torch)
        except AttributeError:
            raise InputError(f"torch {found} has no torch.{part}. {advice}") from None
    if found.partition("+")[0] != TESTED:
        warn(f"torch {found} is untested. {advice}", RuntimeWarning)
