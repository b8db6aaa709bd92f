"""Checks one dumped call against the expected one: inputs, kernels, tiling and outputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from davsim.compare import Expected, TensorComparison, labels_agree, not_compared, overall
from davsim.compare.labels import contradiction
from davsim.compare.results import nothing_to_compare
from davsim.files import DumpedCall, StoredTensor
from davsim.model import DavsimError
from davsim.runtime import Kernel, find_op

from .expected import ExpectedCall
from .kernels import Arguments, CheckedKernels, check_kernels, why_unusable
from .launches import Launch
from .names import op_named
from .rebuilt import DUMP_MODE_ADVICE, Options, from_dump, lack_of
from .tensors import compare_bytes, completed, pair_by_size, pair_tensors, with_labels
from .tiling import compare_tiling
from .verdict import CheckedCall, Gap, remark, state_of

NO_L0_FILES = 'the dump has no L0 files, so no kernel is checked alone: set "dump_level" to "all"'
_FED_OTHERWISE = "its call had other inputs, so no fault is named"


def check_call(expected: ExpectedCall, dumped: DumpedCall, options: Options) -> CheckedCall:
    """Everything that a dump shows of one call, held against what it should show."""
    stored_inputs, stored_outputs = dumped.sides(len(expected.outputs))
    kernel = _own_kernel(expected, dumped)
    if kernel and kernel.output_is_input and len(stored_inputs) > 1:
        stored_inputs = stored_inputs[1:]
    pair = pair_by_size if dumped.is_converted else pair_tensors
    given, written = pair(expected.inputs, stored_inputs), pair(expected.outputs, stored_outputs)
    inputs = [_input(expected, name, stored, dumped, options) for name, stored in given.items()]

    launches = _launches(expected, dumped, options)
    arguments = Arguments(given or {each.name: each for each in stored_inputs}, written)
    kernels = check_kernels(launches, dumped, arguments, options)
    if not stored_inputs:
        inputs = _inputs_in_kernels(expected, kernels)
    same_data = overall(inputs) != "different"

    outputs = []
    for name, tensor in expected.outputs.items():
        if name in written:
            outputs.append(_output(expected, name, written[name], dumped, options, same_data))
        elif in_kernels := _output_in_kernels(name, launches, kernels):
            outputs += [each.replace(name=tensor.name) for each in in_kernels]
        elif tensor.unwritten.size >= tensor.descriptor.nbytes and not dumped.is_aclnn:
            outputs.append(nothing_to_compare(tensor.name))
        elif options.whole_calls:
            outputs.append(not_compared(tensor.name, f"it is missing from {dumped.label}"))
    if not expected.outputs:
        outputs = [each for kernel in kernels.results for each in kernel.outputs]
    if not same_data:  # A diagnosis would blame the kernel for what its caller did.
        outputs = [_unexplained(each) for each in outputs]

    state = state_of_call(dumped)
    return state.replace(
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        kernels=tuple(kernels.results),
        tiling=compare_tiling(kernel, dumped),
        gaps=(
            *state.gaps,
            *_gaps_in_inputs(expected, dumped, stored_inputs, given, inputs),
            *_gaps_in_outputs(expected, dumped, options),
            *_unknown_dtypes(expected, dumped),
            *kernels.gaps,
            *_undumped_launches(expected, dumped, launches, kernels, options),
        ),
    )


def state_of_call(dumped: DumpedCall) -> CheckedCall:
    """What reading the files of a call and of its kernels showed."""
    parts = (dumped, *dumped.kernels)
    state = state_of(file for part in parts for file in part.files)
    unreadable = [Gap(each.message) for part in parts for each in part.unreadable]
    return state.replace(gaps=(*unreadable, *state.gaps))


def _own_kernel(expected: ExpectedCall, dumped: DumpedCall) -> Kernel | None:
    """The call's one launch, where what is dumped is a kernel and no aclnn call."""
    launches = expected.launches or ()
    is_kernel = not (dumped.is_aclnn or dumped.is_converted or dumped.kernels)
    return launches[0].kernel if is_kernel and len(launches) == 1 else None


def _launches(expected: ExpectedCall, dumped: DumpedCall, options: Options) -> Sequence[Launch]:
    """With their bytes, if there are kernels to compare and the call can be run again."""
    if dumped.kernels and expected.rerun and (again := expected.rerun()) is not None:
        return again
    if dumped.kernels and expected.launches is None:
        with suppress(DavsimError):  # Each kernel then says that it has no launch.
            return next(from_dump(find_op(expected.op), dumped, options)).run().launches
    return expected.launches or ()


def _as_dumped(
    call: ExpectedCall, name: str, tensor: Expected, stored: StoredTensor, start: int
) -> tuple[Expected, StoredTensor]:
    """Both sides as CANN dumps them: after phase one, which may relabel or shrink a storage."""
    view = tensor.descriptor
    rewritten = call.rewrites.get(name, view)
    is_as_passed = name in call.inputs and stored.dtype is view.dtype  # So in older exports.
    if rewritten.dtype.bits == view.dtype.bits and not is_as_passed:
        tensor = replace(tensor, descriptor=view.replace(dtype=rewritten.dtype))
    sizes = [rewritten.nbytes]
    if name in call.inputs:
        sizes.append(view.dtype.nbytes(view.numel))
    is_whole = stored.load is not None and stored.address is not None and not stored.misshapen
    if is_whole and stored.used_size in sizes and stored.used_size < view.nbytes:
        return completed(tensor, stored, start)
    return tensor, stored


def _input(
    call: ExpectedCall, name: str, stored: StoredTensor, dumped: DumpedCall, options: Options
) -> TensorComparison:
    start = dumped.start_of(call.inputs[name].descriptor)
    expected, actual = _as_dumped(call, name, call.inputs[name], stored, start)
    return compare_bytes(expected, actual, options, start, diagnose=False)


def _output(
    call: ExpectedCall,
    name: str,
    stored: StoredTensor,
    dumped: DumpedCall,
    options: Options,
    diagnose: bool,
) -> TensorComparison:
    view = call.outputs[name].descriptor
    start = dumped.start_of(view)
    expected, actual = _as_dumped(call, name, call.outputs[name], stored, start)
    result = compare_bytes(expected, actual, options, start, diagnose)
    doubt = call.doubts.get(name)
    is_in_doubt = doubt and result.differing_bytes and "dtype-mislabelled" not in result.faults
    if doubt and is_in_doubt and expected.load and doubt.explains(expected.load(), stored):
        result = not_compared(result.name, doubt.reason)
    if name in call.rewrites and contradiction(call.rewrites[name], stored) is None:
        return result
    return with_labels(result, view, stored)


def _unexplained(output: TensorComparison) -> TensorComparison:
    return output.replace(faults=(), findings=(), notes=(*output.notes, _FED_OTHERWISE))


def _inputs_in_kernels(expected: ExpectedCall, kernels: CheckedKernels) -> list[TensorComparison]:
    """The call's inputs as its kernels read them, for a dump with no L2 file of them."""
    read = [each for kernel in kernels.results for each in kernel.inputs]
    own = [each for each in read if each.name in expected.inputs]
    return [each.replace(name=expected.inputs[each.name].name) for each in own]


def _output_in_kernels(
    name: str, launches: Sequence[Launch], kernels: CheckedKernels
) -> list[TensorComparison]:
    """An output as the kernels that write it left it, if each of them is dumped."""
    writers = [each for each in launches if each.outputs and each.outputs[0].name == name]
    if any(each not in kernels.by_launch for each in writers):
        return []
    return [kernels.by_launch[each].outputs[0] for each in writers]


def _gaps_in_inputs(
    expected: ExpectedCall,
    dumped: DumpedCall,
    stored: Sequence[StoredTensor],
    given: Mapping[str, StoredTensor],
    compared: Sequence[TensorComparison],
) -> Iterator[Gap]:
    if dumped.is_converted:
        return
    if unusable := why_unusable(dumped):
        yield Gap(unusable)
    if not expected.inputs:
        return
    if not compared:
        yield remark(f"the inputs went unchecked: {DUMP_MODE_ADVICE}")
    if blank := [file for file in dumped.files if not any(e.size for e in file.tensors)]:
        yield Gap(f"{blank[0].path} lists no tensor")
    # In graph mode a kernel also takes sizes and strides as tensors, under labels of its own.
    has_extra = len(stored) > len(given) and dumped.from_view_offset
    if stored and (len(given) < len(expected.inputs) or has_extra):
        counts = f"{len(stored)} inputs, and {expected.label} has {len(expected.inputs)}"
        yield Gap(f"{dumped.label} has {counts}")
    for name, each in given.items():
        view = expected.inputs[name].descriptor
        views = (view, expected.rewrites.get(name, view))
        fits = any(labels_agree(d.dtype, each) and not contradiction(d, each) for d in views)
        if dumped.from_view_offset and not fits:
            yield Gap(f"{each.label} is not described as {name} is: {view}")


def _gaps_in_outputs(expected: ExpectedCall, dumped: DumpedCall, options: Options) -> Iterator[Gap]:
    stored = dumped.sides(len(expected.outputs))[1]
    if dumped.is_converted:
        return
    if stored and len(stored) != len(expected.outputs):
        counts = f"{len(stored)} outputs, and {expected.label} has {len(expected.outputs)}"
        yield Gap(f"{dumped.label} has {counts}")
    # L0 files alone can be a whole call, but only if they have its inputs too.
    is_l0_dump = not dumped.files and any(kernel.sides()[0] for kernel in dumped.kernels)
    needs_outputs = expected.outputs or op_named(dumped.name)
    if not stored and needs_outputs and not is_l0_dump:
        yield Gap(f"{dumped.label}: {lack_of('outputs', dumped)}", options.whole_calls)


def _unknown_dtypes(expected: ExpectedCall, dumped: DumpedCall) -> Iterator[Gap]:
    """A dtype number that davsim does not know agrees only with itself, in another dump."""

    def numbers(call: DumpedCall) -> set[object]:
        tensors = [each for part in (call, *call.kernels) for each in part.sides()[1]]
        if expected.inputs:
            tensors += call.sides()[0]
        return {(e.stated or {}).get("dtype_code") for e in tensors if e.dtype is None} - {None, 0}

    for number in numbers(dumped) - (numbers(expected.source) if expected.source else set()):
        yield Gap(f"{dumped.label} has a tensor of the unknown dtype {number}")


def _undumped_launches(
    expected: ExpectedCall,
    dumped: DumpedCall,
    launches: Sequence[Launch],
    kernels: CheckedKernels,
    options: Options,
) -> Iterator[Gap]:
    """A call may have no L0 files at all, or other kernels in place of the model's.

    Where it has only some of the model's kernels, or of another dump's, the rest are missing.
    """
    absent = [each for each in launches if each not in kernels.by_launch]
    if not absent:
        return
    has_stand_ins = len(kernels.by_launch) < len(dumped.kernels)
    if expected.source or (dumped.is_aclnn and dumped.kernels and not has_stand_ins):
        yield Gap(f"{dumped.label} lacks the L0 files of {absent[0].name}", options.whole_calls)
    elif dumped.is_aclnn and not dumped.kernels and dumped.sides()[0]:
        yield remark(NO_L0_FILES)
