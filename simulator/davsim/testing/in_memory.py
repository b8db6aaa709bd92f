"""Compares two single tensors, of which at least one is in memory.

Each side becomes an `Expected`, which has a full descriptor (a tensor on a device, in a trace or in
a manifest), or a `StoredTensor`, which has at most a dtype and a shape (an array, bytes, a file).
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from davsim.compare import Diagnosis, Expected, TensorComparison, compare_tensor
from davsim.compare.arrays import (
    has_view_shape,
    is_flat_bytes,
    other_dtype,
    other_label,
    shape_finding,
    stored_in_memory,
)
from davsim.compare.digests import view_is_written
from davsim.compare.expected import Golden
from davsim.compare.reading import best_reading
from davsim.compare.tensor import as_stored
from davsim.crosscheck.expected import Description, from_stored
from davsim.crosscheck.plugin import Reference
from davsim.crosscheck.rebuilt import Options
from davsim.crosscheck.references import open_reference
from davsim.crosscheck.tensors import can_hold, compare_bytes, with_labels
from davsim.crosscheck.verdict import CheckedCall
from davsim.files import StoredTensor, split_spec
from davsim.files.arrays.raw import View
from davsim.jobs.compare import Comparison, as_comparison, described_with_view
from davsim.model import Descriptor, DType, InputError, listed, tensor_named
from davsim.runtime import Tensor

_NAME = "tensor"
_TOLERANCE_UNUSED = (
    "rtol and atol were not used: they are for the elements of an FP8, 16-bit or 32-bit float "
    "tensor, and not for an output that a trace knows exactly"
)
_BYTE_SIZED = (DType.UINT8, DType.INT8, DType.BOOL)
_WIDER_THAN_BF16 = (DType.FLOAT, DType.DOUBLE)


class _Side(NamedTuple):
    """One side of the comparison."""

    tensor: Expected | StoredTensor
    label: str
    """Its path, or what it is."""
    in_memory: bool = True
    state: tuple[CheckedCall, ...] = ()
    """What reading its file showed."""

    @property
    def stored(self) -> StoredTensor:
        return as_stored(self.tensor) if isinstance(self.tensor, Expected) else self.tensor


def compare_in_memory(
    expected: object, actual: object, said: Description, view: View, options: Options
) -> Comparison:
    """Compare two sides, of which at most one is a path. `said` and `view` describe `expected`."""
    if isinstance(expected, str | os.PathLike):
        theirs = _from_memory("actual", actual)
        ours = _from_path(os.fspath(expected), theirs.stored)
    else:
        ours = _from_memory("expected", expected)
        if isinstance(actual, str | os.PathLike):
            theirs = _from_path(os.fspath(actual), ours.stored)
        else:
            theirs = _from_memory("actual", actual)
    if said != Description() or view.is_given:
        if isinstance(ours.tensor, Expected):
            raise InputError(
                f"expected is {ours.tensor.descriptor}: dtype, shape, format, c0_axis, strides and "
                "offset are only for bytes, an array or a raw file"
            )
        described = described_with_view(_NAME, ours.tensor, said, view)
        ours = ours._replace(tensor=described, in_memory=True)  # No longer read as a file.

    differences = _never_written(ours.tensor, theirs.tensor)
    if isinstance(theirs.tensor, Expected) and not theirs.in_memory:
        result = _compare(theirs, ours, options)  # A trace knows more, such as an error bound.
    else:
        result = _compare(ours, theirs, options)
    if (options.rtol or options.atol) and result.differing_bytes and result.basis != "tolerance":
        result = result.replace(notes=(*result.notes, _TOLERANCE_UNUSED))
    checked = [*ours.state, *theirs.state, CheckedCall(outputs=(result,), differences=differences)]
    return as_comparison(checked, Path(ours.label), (), ours.label, (theirs.label,))


def _from_memory(label: str, value: object) -> _Side:
    if not isinstance(value, Tensor):
        return _Side(stored_in_memory(label, value), label)
    tensor = Expected(
        name=_NAME, descriptor=value.descriptor, load=value.raw, unwritten=value.unwritten
    )
    return _Side(tensor, label)


def _from_path(spec: str, partner: StoredTensor) -> _Side:
    path, name = split_spec(spec)
    reference, state, contents = open_reference(path, Description())
    name = name or _only_partner(reference, partner)
    if contents is None:
        return _Side(reference.expected(name, partner), spec, False, tuple(state))
    stored = contents.tensors[tensor_named(name, contents.tensors, path)]
    return _Side(stored, spec, False, tuple(state))


def _only_partner(reference: Reference, partner: StoredTensor) -> str:
    """Return the name of a file's only tensor, or of the only one with the partner's size."""
    names = list(reference.sizes)
    if len(names) > 1 and reference.history is not None:
        names = [n for n in names if can_hold(partner, reference.expected(n, None).descriptor)]
    elif len(names) > 1:
        names = [name for name in names if reference.sizes[name] == partner.size]
    if len(names) != 1:
        raise InputError(
            f"{reference.path} holds {listed(reference.sizes) or 'no outputs'}: "
            f"pick a tensor with {reference.path}:NAME"
        )
    return names[0]


def _never_written(
    expected: Expected | StoredTensor, actual: Expected | StoredTensor
) -> tuple[str, ...]:
    """Report actual bytes that nobody wrote. Their fill may equal the expected ones by chance."""
    if isinstance(actual, StoredTensor) or not actual.unwritten:
        return ()
    if isinstance(expected, StoredTensor):
        return () if view_is_written(actual) else ("some actual elements were never written",)
    size = actual.descriptor.nbytes
    count = np.count_nonzero(actual.unwritten.mask(size) & ~expected.unwritten.mask(size))
    return (f"{count:,} of the actual bytes were never written",) if count else ()


def _compare(ours: _Side, theirs: _Side, options: Options) -> TensorComparison:
    """Compare the bytes, and then hold the dtypes and the shapes against each other."""
    expected, actual = ours.tensor, theirs.tensor
    if isinstance(expected, StoredTensor):
        if isinstance(actual, Expected):
            result = _golden_against_tensor(expected, actual, options)
            return _with_array_labels(result, actual.descriptor, expected, ours.in_memory)
        both_in_memory = ours.in_memory and theirs.in_memory
        return _golden_against_array(expected, actual, both_in_memory, options)
    if ours.in_memory:
        expected = _as_golden(expected, options)
    if isinstance(actual, StoredTensor):
        result = compare_bytes(expected, _as_view(actual, expected.descriptor), options)
        return _with_array_labels(result, expected.descriptor, actual, theirs.in_memory)
    result = compare_bytes(expected, theirs.stored, options)
    return _with_findings(result, _descriptor_findings(expected.descriptor, actual.descriptor))


def _golden_against_tensor(
    golden: StoredTensor, actual: Expected, options: Options
) -> TensorComparison:
    """Put the golden values in the tensor's layout, so that offsets and faults are the tensor's."""
    assert actual.load is not None
    stored = _as_view(golden, actual.descriptor)
    if golden.load is None or not actual.descriptor.nbytes:
        return compare_tensor(actual, stored)
    pair, basis, notes = best_reading(actual, actual.load(), stored)
    if pair.actual_dtype or pair.actual.size != pair.expected.size:
        as_it_is = from_stored(_NAME, golden, None, Description())
        result = compare_tensor(as_it_is, as_stored(actual))
        if result.verdict != "different":  # A container fits one way round and not the other.
            return compare_tensor(actual, stored)
        return result
    expected = Expected(name=_NAME, descriptor=pair.tensor, load=pair.actual.view)
    found = as_stored(replace(expected, load=pair.expected.view))
    result = compare_bytes(_as_golden(expected, options), found, options)
    if basis == "logical" and result.basis == "bytes":
        result = result.replace(basis=basis, blind_spots=())
    return result.replace(notes=(*result.notes, *notes))


def _golden_against_array(
    golden: StoredTensor, actual: StoredTensor, both_in_memory: bool, options: Options
) -> TensorComparison:
    """Compare two sides without a descriptor. Two arrays must agree in dtype and in shape."""
    are_arrays = both_in_memory and golden.dtype is not None and actual.dtype is not None
    if is_flat_bytes(golden) and actual.dtype not in _BYTE_SIZED:
        golden, are_arrays = replace(golden, dtype=None, shape=None), False
    if is_flat_bytes(actual) and golden.dtype not in _BYTE_SIZED:
        are_arrays = False
    expected = from_stored(_NAME, golden, None if are_arrays else actual, Description())
    tensor = expected.descriptor
    result = compare_bytes(_as_golden(expected, options), _as_view(actual, tensor), options)
    if not are_arrays:
        return _with_array_labels(result, tensor, actual, in_memory=False)
    other = actual.descriptor()
    return _with_findings(result, _descriptor_findings(tensor, other))


def _as_golden(expected: Expected, options: Options) -> Expected:
    """Return a side that has no error bound, held to `rtol` and `atol` if either is given."""
    if not (options.rtol or options.atol):
        return expected
    return replace(Golden(**vars(expected)), exact=False)


def _is_dumped(stored: StoredTensor) -> bool:
    return stored.format is not None or stored.address is not None


def _as_view(stored: StoredTensor, tensor: Descriptor) -> StoredTensor:
    """Mark an array in the view's shape as the values, so that it cannot pass as the storage."""
    if has_view_shape(stored, tensor) and not _is_dumped(stored):
        return replace(stored, strided=True)
    return stored


def _with_array_labels(
    result: TensorComparison, tensor: Descriptor, stored: StoredTensor, in_memory: bool
) -> TensorComparison:
    """Add what contradicts a descriptor in the dtype or the shape of an array or a file."""
    if _is_dumped(stored):
        return with_labels(result, tensor, stored)
    findings = []
    # A .npy file has to widen BF16, but NumPy and torch can both hold it in memory.
    if in_memory and tensor.dtype is DType.BF16 and stored.dtype in _WIDER_THAN_BF16:
        observation = f"One side is {stored.dtype}, and the other {tensor.dtype}."
        findings.append(other_dtype(observation))
    wrong_shape = shape_finding(tensor, stored)
    if wrong_shape is not None:
        findings.append(wrong_shape)
    return _with_findings(result, findings)


def _descriptor_findings(expected: Descriptor, actual: Descriptor) -> list[Diagnosis]:
    findings = []
    if expected.dtype is not actual.dtype:
        observation = f"The dtype is {actual.dtype}, and {expected.dtype} is expected."
        findings.append(other_dtype(observation))
    c0_axes = {expected.c0_axis, actual.c0_axis} - {None}
    if _placement(expected) != _placement(actual):
        findings.append(other_label(f"It is {actual}, and {expected} is expected."))
    elif len(c0_axes) > 1:
        observation = f"C0 runs along axis {actual.c0_axis}, and {expected.c0_axis} is expected."
        findings.append(other_label(observation))
    return findings


def _placement(tensor: Descriptor) -> tuple[object, ...]:
    """Return all that says where the elements lie, without what makes no difference to that."""
    if tensor.format.private:
        return tensor.shape, tensor.format, tensor.offset, tensor.storage_shape
    strides = [s for size, s in zip(tensor.shape, tensor.strides, strict=True) if size > 1]
    return tensor.shape, tensor.format, tensor.offset, strides


def _with_findings(result: TensorComparison, findings: list[Diagnosis]) -> TensorComparison:
    """Return the result, made `different` if there is a finding on its labels."""
    if not findings:
        return result
    new = [finding for finding in findings if finding.id not in result.faults]
    return result.replace(
        verdict="different",
        equal=False,
        faults=(*(finding.id for finding in new), *result.faults),
        findings=(*new, *result.findings),
        distance=None,
        blind_spots=(),
    )
