"""Checks the version of torch. The backend uses private parts, which any release may change."""

from functools import reduce
from importlib.metadata import distributions
from types import ModuleType

from davsim import InputError

from .errors import warn

SUPPORTED = ("2.10", "2.11", "2.12", "2.13", "2.14")

_PRIVATE_PARTS = (
    "utils.backend_registration._setup_privateuseone_for_python_backend",
    "_C._acc.create_empty_tensor",
    "_C._construct_storage_from_data_pointer",
    "_C._get_tensor_metadata",
    "_C._should_allow_numbers_as_tensors",
    "_tensor_str._tensor_str",
    "float4_e2m1fn_x2",
)


def release_of(torch: ModuleType) -> str:
    """Return torch's version without its build: `2.13.0` for `2.13.0+cpu`."""
    return str(torch.__version__).partition("+")[0]


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])


def installed_series() -> str:
    """Return `2.13` for an installed torch 2.13.x, without importing it.

    A torch that is not supported counts as the newest that is.
    """
    versions = [each.version for each in distributions(name="torch")]
    if versions and _series(versions[0]) in SUPPORTED:
        return _series(versions[0])
    return SUPPORTED[-1]


def check(torch: ModuleType) -> None:
    """Refuse a torch that lacks one of the private parts, and warn of an untested one."""
    found = release_of(torch)
    advice = f"davsim's torch_npu supports torch {SUPPORTED[0]} to {SUPPORTED[-1]}"
    for part in _PRIVATE_PARTS:
        try:
            reduce(getattr, part.split("."), torch)
        except AttributeError:
            raise InputError(f"torch {found} has no torch.{part}. {advice}") from None
    if _series(found) not in SUPPORTED:
        warn(f"torch {found} is untested. {advice}", RuntimeWarning)
