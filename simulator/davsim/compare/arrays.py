"""Arrays and bytes in memory as a side of a comparison, and the shapes that they may have."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from davsim.files import StoredTensor
from davsim.model import Array, Descriptor, DType, InputError, Shape, pack

from .results import Diagnosis


def stored_in_memory(name: str, value: object) -> StoredTensor:
    """Describe a NumPy array, a torch tensor or bytes as a file would. Raises for anything else."""
    torch = sys.modules.get("torch")  # Whoever has a torch tensor has imported torch.
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_torch(name, value, torch)
    if isinstance(value, bytes | bytearray | memoryview):
        data = np.frombuffer(bytes(value), np.uint8)
        return StoredTensor(name=name, path=Path(name), size=data.size, load=data.view)
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.ma.MaskedArray):
        array = np.asarray(value)
        if array.dtype.byteorder == ">":
            array = array.astype(array.dtype.newbyteorder("<"))
        dtype = DType.of_array(array.dtype)
        return _from_codes(name, array.view(dtype.code_type), dtype)
    raise InputError(
        f"{name} is a {type(value).__name__}: give a davsim tensor, a NumPy array, a torch tensor, "
        "bytes or a path"
    )


def _from_codes(name: str, codes: Array, dtype: DType) -> StoredTensor:
    data = pack(codes, dtype)
    return StoredTensor(
        name=name, path=Path(name), size=data.size, load=data.view, dtype=dtype, shape=codes.shape
    )


def _from_torch(name: str, tensor: Any, torch: Any) -> StoredTensor:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        raise InputError(f"{name} is a sparse, quantised, nested or meta tensor: give a plain one")
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    dtype = DType.parse(dtype_name)
    on_cpu = tensor.detach().cpu().resolve_conj().resolve_neg()
    if on_cpu.is_complex():
        return stored_in_memory(name, on_cpu.numpy())
    # NumPy lacks most small floats, so the bits go through integers of the same width.
    codes = on_cpu.view(getattr(torch, f"int{8 * on_cpu.element_size()}")).numpy()
    codes = codes.view(f"u{codes.itemsize}")
    if not dtype_name.endswith("_x2"):
        return _from_codes(name, codes, dtype)
    # The two values of a byte are neighbours in memory, whichever axis that is in the view.
    is_transposed = tensor.dim() >= 2 and tensor.stride(-2) == 1 and tensor.stride(-1) != 1
    stored = _from_codes(name, codes, DType.UINT8)
    return replace(stored, dtype=dtype, packed_axis=-2 if is_transposed else -1, strided=True)


def is_flat_bytes(stored: StoredTensor) -> bool:
    """Whether a payload claims no dtype and no shape, like `bytes` or the result of `raw()`."""
    is_flat = stored.shape is None or len(stored.shape) == 1
    return is_flat and stored.dtype in (None, DType.UINT8)


def has_view_shape(stored: StoredTensor, tensor: Descriptor) -> bool:
    """Whether an array has the tensor's logical shape, and so holds its values and not storage."""
    return tensor.shape in _element_shapes(stored, tensor)


def shape_finding(tensor: Descriptor, stored: StoredTensor) -> Diagnosis | None:
    """Return a finding unless an array has the view's shape, an NZ storage's shape, or is flat."""
    shapes = _element_shapes(stored, tensor)
    if stored.shape is None or len(stored.shape) == 1 or tensor.shape in shapes:
        return None
    if tensor.format.private and tensor.storage_shape in shapes:
        return None
    return other_label(f"One side has the shape {list(stored.shape)}, and the other is {tensor}.")


def _element_shapes(stored: StoredTensor, tensor: Descriptor) -> list[Shape]:
    """List the shapes that an array may stand for. Its items may each carry several 4-bit codes."""
    shape, label = stored.element_shape, stored.dtype
    if shape is None:
        return []
    shapes = [shape]
    if shape and label is not None and tensor.dtype.bits == 4 and label.bits > 4:
        shapes.append((*shape[:-1], shape[-1] * label.bits // 4))
        if len(shape) >= 2 and label.bits == 8 and not tensor.dense:
            shapes.append((*shape[:-2], 2 * shape[-2], shape[-1]))
    return shapes


def other_label(observation: str) -> Diagnosis:
    """Make the finding on two sides whose shapes, views or formats differ."""
    advice = "To compare the values alone, give both sides as arrays of one shape."
    return Diagnosis(id="format-label-wrong", observation=observation, advice=advice)


def other_dtype(observation: str) -> Diagnosis:
    """Make the finding on two sides whose dtypes differ."""
    advice = "Values are never converted for a comparison. Cast one side, if that is meant."
    return Diagnosis(id="dtype-mislabelled", observation=observation, advice=advice)
