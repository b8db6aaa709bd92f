"""`torch.npu`, for one card on which every op has finished when it returns."""

import time
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import NoReturn

import torch

from davsim_ops.frontends.torch_npu import dumps as _dumps
from davsim_ops.frontends.torch_npu import errors, memory, session
from davsim_ops.frontends.torch_npu.aten import require_first_card

from . import _C

_Device = torch.device | str | int | None


def is_available() -> bool:
    """Return True: the simulated card is always there."""
    return True


def _nothing_to_do(*args: object, **kwargs: object) -> None:
    """Do nothing: there is no queue to wait for, no cache and no compiler."""


is_initialized = is_bf16_supported = is_available
init = _lazy_init = empty_cache = set_compile_mode = set_option = set_stream = _nothing_to_do
init_dump, set_dump, finalize_dump = _dumps.init_dump, _dumps.set_dump, _dumps.finalize_dump


def _is_in_bad_fork() -> bool:
    return False


def is_current_stream_capturing() -> bool:
    """Return False: graphs are not modelled, so nothing is ever captured."""
    return False


def device_count() -> int:
    """Return 1, the number of cards."""
    return 1


def current_device() -> int:
    """Return 0, the index of the one card."""
    return 0


def set_device(device: _Device) -> None:
    """Select a card. Only the first is modelled."""
    require_first_card(device)


def synchronize(device: _Device = None) -> None:
    """Return at once: every op has already finished."""
    require_first_card(device)


class device(nullcontext[None]):
    """A context that selects a card. Only the first is modelled."""

    def __init__(self, device: _Device) -> None:
        require_first_card(device)
        super().__init__()


def get_device_name(device: _Device = None) -> str:
    """Return the name of the simulated SoC."""
    return get_device_properties(device).name  # type: ignore[no-any-return]


def get_soc_version() -> int:
    """Return `torch_npu`'s number for the chip: 260 for the Ascend 950."""
    return _C._npu_get_soc_version()


def get_device_properties(device: _Device = None) -> SimpleNamespace:
    """Return the SoC's `name`, `total_memory` and `vector_core_num`."""
    require_first_card(device)
    soc = session.device().soc
    return SimpleNamespace(
        name=soc.name, total_memory=soc.gm_bytes, vector_core_num=soc.vector_cores
    )


def memory_allocated(device: _Device = None) -> int:
    """Return the bytes of GM that torch's tensors take."""
    require_first_card(device)
    return memory.bytes_held()


memory_reserved = memory_allocated


def mem_get_info(device: _Device = None) -> tuple[int, int]:
    """Return the free and the total bytes of GM."""
    total = session.device().soc.gm_bytes
    return total - memory_allocated(device), total


def get_amp_supported_dtype() -> list[torch.dtype]:
    """Return no dtype, so `torch.autocast` warns and turns itself off."""
    return []


def manual_seed(seed: int) -> None:
    """Seed the CPU's generator, from which random npu tensors are drawn."""
    torch.default_generator.manual_seed(int(seed))


manual_seed_all = manual_seed


def get_rng_state(device: _Device = None) -> torch.Tensor:
    """Return the state of the CPU's generator."""
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    """Set the state of the CPU's generator."""
    torch.set_rng_state(new_state)


class Event:
    """A point in time. Its times are the simulator's, and say nothing of a card's."""

    wait = synchronize = _nothing_to_do

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.record()

    def record(self, stream: "Stream | None" = None) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        return (end_event._seconds - self._seconds) * 1e3


class Stream(nullcontext[None]):
    """A stream on which all work is always done."""

    synchronize = wait_stream = wait_event = _nothing_to_do

    def __init__(self, device: _Device = None, priority: int = 0) -> None:
        require_first_card(device)
        super().__init__()

    def query(self) -> bool:
        return True

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


_default_stream = Stream()


def current_stream(device: _Device = None) -> Stream:
    """Return the one stream."""
    require_first_card(device)
    return _default_stream


default_stream = current_stream


def stream(stream: Stream | None) -> AbstractContextManager[None]:
    """Return a context that changes nothing, as streams do not differ."""
    return nullcontext()


class _Config:
    @property
    def allow_internal_format(self) -> bool:
        return False

    @allow_internal_format.setter
    def allow_internal_format(self, allow: bool) -> None:
        if allow:
            message = "allow_internal_format cannot be enabled on the Ascend 950, and stays False"
            errors.warn(message, UserWarning)


config = _Config()


def __getattr__(name: str) -> NoReturn:
    raise errors.not_modelled(f"torch.npu.{name}", errors.MissingAttribute)
