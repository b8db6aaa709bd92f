"""Torch's own ops on the npu. They run on the CPU, in place on GM, and count as host writes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from .errors import Code, not_modelled, require
from .memory import (
    CPU_KERNELS,
    STORAGES_CAN_MOVE,
    bind,
    block_of,
    empty,
    on_host,
    resize_storage,
    resized_copy,
    span,
)

_METADATA_ONLY = (
    "as_strided",
    "view",
    "view_as_real",
    "view_as_complex",
    "_reshape_alias",
    "unfold",
    "is_set_to",
    "set_.source_Storage",
    "set_.source_Storage_storage_offset",
    "set_.source_Tensor",
)
_OWNERS_WITHOUT_VIEWS = 2
"""The owners of a storage that one tensor uses: the tensor, and the storage's Python object."""
_WRITTEN_UNDECLARED = ("running_mean", "running_var")
"""Arguments that batch norm writes, though its schema does not say so."""
_TAKE_CPU_INDICES = ("aten::index", "aten::index_put_", "aten::_index_put_impl_")


def require_first_card(device: torch.device | str | int | None) -> None:
    """Raise "not modelled" for any card but the first."""
    index = torch.device(device).index if isinstance(device, torch.device | str) else device
    if index is not None and index > 0:
        raise not_modelled(f"npu:{index}; there is one card, npu:0")


def require_all_on_npu(op: str, tensors: Sequence[object]) -> None:
    """Raise torch's usual error if a tensor among the values is not on the npu."""
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and tensor.device.type != "npu":
            raise RuntimeError(
                Code.PARAMETER.ending(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, npu:0 and {tensor.device}! (in {op})"
                )
            )


def _on_npu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def _require_base_format(op: str, tensor: torch.Tensor) -> None:
    block = block_of(tensor)
    require(
        block.tiles is None,
        f"{op} is not supported on a tensor in the internal format {block.tag}; "
        "cast it to ND with npu_format_cast(tensor, 2), or take its logical values with .cpu()",
        Code.UNSUPPORTED,
    )


def _allocate_like(model: torch.Tensor) -> torch.Tensor:
    return empty(tuple(model.shape), model.dtype, model.stride())


def _factory(make: Callable[..., torch.Tensor], *args: Any, **options: Any) -> torch.Tensor:
    """Make an empty npu tensor. A meta tensor checks the arguments, and works out the strides."""
    require_first_card(options.get("device"))
    return _allocate_like(make(*args, **options | {"device": "meta", "pin_memory": False}))


def _resize(tensor: torch.Tensor, size: Sequence[int], **options: Any) -> torch.Tensor:
    if tuple(size) == tensor.shape and not options:
        return tensor
    _require_base_format("resize_", tensor)
    strides = torch.empty(size, device="meta", **options).stride()
    storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
    needed = (offset + span(tuple(size), strides)) * tensor.itemsize
    if needed > storage.nbytes():
        has_views = torch._C._storage_Use_Count(storage._cdata) > _OWNERS_WITHOUT_VIEWS
        if STORAGES_CAN_MOVE or has_views:
            resize_storage(storage, needed)
        else:  # No view has to follow, so the tensor can take a new storage.
            storage = resized_copy(storage, needed)
    return bind(tensor, storage, offset, tuple(size), strides)


def _clear(tensor: torch.Tensor) -> torch.Tensor:
    return bind(tensor, empty((0,), tensor.dtype).untyped_storage(), 0, (0,), (1,))


def _contiguous_axis(tensor: torch.Tensor) -> int | None:
    """Return the axis of stride 1, counted from the end so that broadcasting keeps it."""
    axes = range(-1, -tensor.dim() - 1, -1)
    return next((a for a in axes if tensor.stride(a) == 1 and tensor.size(a) > 1), None)


def _note_byte_order(source: torch.Tensor, target: torch.Tensor) -> None:
    """Record whether a copy leaves the target's bytes transposed, which spoils packed values."""
    axes = (_contiguous_axis(source), _contiguous_axis(target))
    copy_transposes = None not in axes and axes[0] != axes[1]
    source_transposed = _on_npu(source) and block_of(source).transposed_as_bytes
    block = block_of(target)
    old_bytes_remain = target.numel() < block.allocation.size
    if not (block.transposed_as_bytes and old_bytes_remain):
        # Transposing the bytes a second time puts them back.
        block.transposed_as_bytes = source_transposed != copy_transposes


def _is_whole_nz(tensor: torch.Tensor) -> bool:
    """Whether this is an NZ tensor as it was made, and not a slice or another view of one."""
    tiles = block_of(tensor).tiles if _on_npu(tensor) else None
    return (
        tiles is not None
        and (tiles.shape, tiles.dtype.nbytes(1)) == (tensor.shape, tensor.itemsize)
        and tensor.is_contiguous()
        and tensor.storage_offset() == 0
    )


def _are_alike_nz(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Whether this is the one copy of NZ on the card that `torch_npu` allows on the Ascend 950."""
    if not (_is_whole_nz(source) and _is_whole_nz(target)):
        return False
    return source.dtype == target.dtype and block_of(source).tiles == block_of(target).tiles


def _require_copyable(source: torch.Tensor, target: torch.Tensor) -> None:
    """Refuse a copy to the npu with NZ on either side, as `torch_npu` does on the Ascend 950."""
    to = block_of(target)
    require(
        to.tiles is None,
        f"copy_ is not supported into a tensor in the internal format {to.tag}, except between "
        "whole, contiguous tensors of one dtype, shape and format; cast the source with "
        "npu_format_cast as the target was cast, or cast the target to ND",
        Code.UNSUPPORTED,
    )
    if _on_npu(source):
        of = block_of(source)
        require(
            of.tiles is None,
            f"copy_ is not supported from a tensor in the internal format {of.tag}; cast it to ND "
            "with npu_format_cast(tensor, 2), or take its logical values with .cpu(). If it comes "
            'from torch.load, which keeps the format, pass map_location="cpu" there',
            Code.UNSUPPORTED,
        )


def _copy_from(
    source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False
) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    if _are_alike_nz(source, target):
        block_of(target).write_copy(block_of(source))
        return target
    if _on_npu(target):
        _require_copyable(source, target)
    read = on_host(source) if _on_npu(source) else source.detach()
    read = read.expand(target.shape)  # A wrong shape fails before any byte counts as written.
    written = on_host(target, write=True) if _on_npu(target) else target.detach()
    if source.dtype == target.dtype and source.itemsize == 1:
        # The CPU has no strided copy for some of the one-byte types.
        read, written = read.view(torch.uint8), written.view(torch.uint8)
        if _on_npu(target):
            _note_byte_order(source, target)
    written.copy_(read)
    return target


def _to_copy(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    """Copy synchronously, so that no copy needs the pinned memory that this backend lacks."""
    options |= {"non_blocking": False, "pin_memory": False}
    copy: torch.Tensor = torch.ops.aten._to_copy.default.redispatch(CPU_KERNELS, tensor, **options)
    return copy


def _convolution(*args: Any, **options: Any) -> None:
    raise not_modelled("convolution on the npu")


def run_on_cpu(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run any other op with the CPU's kernel, on tensors that share the bytes of the npu ones."""
    name, parameters = op._schema.name, op._schema.arguments
    if op.namespace != "aten":
        raise not_modelled(f"{name} on the npu")
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    twins: dict[int, torch.Tensor] = {}
    outs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def twin_of(parameter: torch.Argument, value: Any) -> Any:
        if isinstance(value, torch.device):
            require_first_card(value)
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        is_written = parameter.alias_info is not None and parameter.alias_info.is_write
        is_written |= parameter.name in _WRITTEN_UNDECLARED
        if not _on_npu(value):
            is_index = name in _TAKE_CPU_INDICES and parameter.name == "indices"
            if is_written or not (value.dim() == 0 or is_index):
                require_all_on_npu(name, [value])
            return value
        _require_base_format(name, value)
        if is_written and parameter.kwarg_only:  # The CPU cannot resize GM, so `out=` is copied.
            twin = torch.empty_like(value, device="cpu")
            outs.append((twin, value))
        else:
            twin = on_host(value, write=is_written)
        twins[id(twin)] = value
        return twin

    def back(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in twins:
            return twins[id(value)]
        if value.layout != torch.strided or value.is_quantized:
            raise not_modelled(f"{name} on the npu: its result is sparse or quantised")
        return _copy_from(value, _allocate_like(torch.empty_like(value, device="meta")))

    on_cpu = {
        each.name: tree_map(partial(twin_of, each), given[each.name])
        for each in parameters
        if each.name in given
    }
    values = list(on_cpu.values())
    result = _call(op, values[: len(args)], {key: on_cpu[key] for key in kwargs})
    for twin, out in outs:
        _copy_from(twin, _resize(out, twin.shape))
    return tree_map(back, result)


def _call(op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call the op. A Python number in the place of a tensor becomes one, if the op needs that."""
    reference = next((each for each in tree_leaves(args) if isinstance(each, torch.Tensor)), None)
    for place, (parameter, value) in enumerate(zip(op._schema.arguments, args, strict=False)):
        is_number = isinstance(value, int | float | complex)
        if is_number and "Tensor" in str(parameter.type) and not _takes_numbers(op):
            dtype = None if reference is None else torch.result_type(reference, value)
            args[place] = torch.tensor(value, device="cpu", dtype=dtype)
    return op(*args, **kwargs)


def _takes_numbers(op: OpOverload) -> bool:
    return bool(torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__))


def _metadata_kernel(name: str) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return partial(op.redispatch, CPU_KERNELS)


KERNELS: dict[str, Callable[..., Any]] = {
    **{name: _metadata_kernel(name) for name in _METADATA_ONLY},
    "empty.memory_format": partial(_factory, torch.empty),
    "empty_strided": partial(_factory, torch.empty_strided),
    "resize_": _resize,
    "set_": _clear,
    "_copy_from": _copy_from,
    "_to_copy": _to_copy,
    "_local_scalar_dense": lambda tensor: on_host(tensor).item(),
    "convolution_overrideable": _convolution,
}


def may_replace_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """Allow `parameter.data = ...` to move a parameter between CPU and npu, as upstream does."""
    pair = (tensor, data)
    return all(t.layout == torch.strided and t.device.type in ("cpu", "npu") for t in pair)
