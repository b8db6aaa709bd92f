"""Checks one dumped call against the expected one: inputs, kernels, tiling and outputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from davsim.compare import Expected, TensorComparison, labels_agree, not_compared, overall
from davsim.compare.labels import contradiction
from davsim.compare.results import nothing_to_compare
from davsim.files import DumpedCall, StoredTensor
from davsim.model import DavsimError, Descriptor
from davsim.runtime import Kernel, find_op

from .expected import ExpectedCall
from .kernels import Arguments, CheckedKernels, check_kernels, why_unusable
from .launches import Launch
from .names import op_named
from .rebuilt import DUMP_MODE_ADVICE, Options, from_dump, lack_of
from .tensors import compare_bytes, padded_to_storage, pair_by_size, pair_tensors, with_labels
from .tiling import compare_tiling
from .verdict import CheckedCall, Gap, remark, state_of

NO_L0_FILES = 'the dump has no L0 files, so no kernel is checked alone: set "dump_level" to "all"'
_OTHER_INPUTS = "its call had other inputs, so no fault is named"


def check_call(expected: ExpectedCall, dumped: DumpedCall, options: Options) -> CheckedCall:
    """Compare a dumped call with the expected one: its inputs, kernels, outputs and tiling.

    Whatever is missing or cannot be judged becomes a gap in the result.
    """
    stored_inputs, stored_outputs = dumped.sides(len(expected.outputs))
    kernel = _own_kernel(expected, dumped)
    if kernel and kernel.output_is_input and len(stored_inputs) > 1:
        stored_inputs = stored_inputs[1:]
    pair = pair_by_size if dumped.is_converted else pair_tensors
    given = pair(expected.inputs, stored_inputs)
    written = pair(expected.outputs, stored_outputs)
    inputs = [_compare_input(expected, name, each, dumped, options) for name, each in given.items()]

    launches = _expected_launches(expected, dumped, options)
    arguments = Arguments(given or {each.name: each for each in stored_inputs}, written)
    kernels = check_kernels(launches, dumped, arguments, options)
    if not stored_inputs:
        inputs = _inputs_in_kernels(expected, kernels)

    same_inputs = overall(inputs) != "different"
    outputs = _compare_outputs(expected, dumped, written, launches, kernels, options, same_inputs)
    if not same_inputs:  # A diagnosis would blame the kernel for what its caller did.
        outputs = [_without_diagnosis(each) for each in outputs]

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


def _compare_outputs(
    expected: ExpectedCall,
    dumped: DumpedCall,
    written: Mapping[str, StoredTensor],
    launches: Sequence[Launch],
    kernels: CheckedKernels,
    options: Options,
    diagnose: bool,
) -> list[TensorComparison]:
    """Give a result for each expected output: from the call's own files, or else from L0 files.

    `written` has the outputs in the call's own files. One that is in neither is `not_compared`.
    """
    if not expected.outputs:
        return [each for kernel in kernels.results for each in kernel.outputs]
    results = []
    for name, tensor in expected.outputs.items():
        if name in written:
            stored = written[name]
            results.append(_compare_output(expected, name, stored, dumped, options, diagnose))
            continue
        in_kernels = _output_in_kernels(name, launches, kernels)
        if in_kernels:
            results += [each.replace(name=tensor.name) for each in in_kernels]
        elif tensor.unwritten.size >= tensor.descriptor.nbytes and not dumped.is_aclnn:
            results.append(nothing_to_compare(tensor.name))
        elif options.whole_calls:
            results.append(not_compared(tensor.name, f"it is missing from {dumped.label}"))
    return results


def state_of_call(dumped: DumpedCall) -> CheckedCall:
    """Report the state of a call's files and its kernels' files, as `state_of` does.

    A file that cannot be read blocks a match.
    """
    parts = (dumped, *dumped.kernels)
    state = state_of(file for part in parts for file in part.files)
    unreadable = [Gap(each.message) for part in parts for each in part.unreadable]
    return state.replace(gaps=(*unreadable, *state.gaps))


def _own_kernel(expected: ExpectedCall, dumped: DumpedCall) -> Kernel | None:
    """Return the model's kernel if the call is one launch and the dump is of a single kernel."""
    launches = expected.launches or ()
    if dumped.is_kernel and len(launches) == 1:
        return launches[0].kernel
    return None


def _expected_launches(
    expected: ExpectedCall, dumped: DumpedCall, options: Options
) -> Sequence[Launch]:
    """Return the launches that the dumped kernels are compared with.

    A trace keeps only digests of its launches, so the call is run again to get their bytes. If the
    expected side does not know its launches, the call is run from the dump's own inputs.
    """
    if not dumped.kernels:
        return expected.launches or ()
    if expected.rerun:
        with_bytes = expected.rerun()
        if with_bytes is not None:
            return with_bytes
    if expected.launches is None:
        with suppress(DavsimError):  # Each kernel then says that it has no launch.
            reading = next(from_dump(find_op(expected.op), dumped, options))
            return reading.run().launches
    return expected.launches or ()


def _as_dumped(
    call: ExpectedCall, name: str, tensor: Expected, stored: StoredTensor, start: int
) -> tuple[Expected, StoredTensor]:
    """Adjust an expected tensor and its payload to the way in which CANN dumps them.

    CANN dumps after phase one, which may change a tensor's dtype or shrink its storage. The
    expected tensor gets the new dtype, and a payload that was shrunk is padded.
    """
    view = tensor.descriptor
    rewritten = call.rewrites.get(name, view)
    # Dumps that older versions of davsim exported keep the dtype that the caller passed.
    is_as_passed = name in call.inputs and stored.dtype is view.dtype
    if rewritten.dtype.bits == view.dtype.bits and not is_as_passed:
        tensor = replace(tensor, descriptor=view.replace(dtype=rewritten.dtype))
    sizes = [rewritten.nbytes]
    if name in call.inputs:
        sizes.append(view.dtype.nbytes(view.numel))
    is_whole = stored.load is not None and stored.address is not None and not stored.misshapen
    if is_whole and stored.used_size in sizes and stored.used_size < view.nbytes:
        return padded_to_storage(tensor, stored, start)
    return tensor, stored


def _compare_input(
    call: ExpectedCall, name: str, stored: StoredTensor, dumped: DumpedCall, options: Options
) -> TensorComparison:
    """Compare the bytes of one dumped input. Its fault is named later, in `causes`."""
    start = dumped.start_of(call.inputs[name].descriptor)
    expected, actual = _as_dumped(call, name, call.inputs[name], stored, start)
    return compare_bytes(expected, actual, options, start, diagnose=False)


def _compare_output(
    call: ExpectedCall,
    name: str,
    stored: StoredTensor,
    dumped: DumpedCall,
    options: Options,
    diagnose: bool,
) -> TensorComparison:
    """Compare one dumped output: its bytes, and then the labels in its header.

    A difference that the output's `Doubt` explains is `not_compared`. The header may describe the
    output as it was passed, or as phase one rewrote it.
    """
    view = call.outputs[name].descriptor
    start = dumped.start_of(view)
    expected, actual = _as_dumped(call, name, call.outputs[name], stored, start)
    result = compare_bytes(expected, actual, options, start, diagnose)
    doubt = call.doubts.get(name)
    bytes_differ = result.differing_bytes and "dtype-mislabelled" not in result.faults
    if bytes_differ and doubt and expected.load and doubt.explains(expected.load(), stored):
        result = not_compared(result.name, doubt.reason)
    if name in call.rewrites and contradiction(call.rewrites[name], stored) is None:
        return result
    return with_labels(result, view, stored)


def _without_diagnosis(output: TensorComparison) -> TensorComparison:
    """Drop an output's faults, and note that its call had other inputs."""
    return output.replace(faults=(), findings=(), notes=(*output.notes, _OTHER_INPUTS))


def _inputs_in_kernels(expected: ExpectedCall, kernels: CheckedKernels) -> list[TensorComparison]:
    """Return the results for the call's inputs from its L0 files, for a dump with no L2 inputs."""
    read = [each for kernel in kernels.results for each in kernel.inputs]
    own = [each for each in read if each.name in expected.inputs]
    return [each.replace(name=expected.inputs[each.name].name) for each in own]


def _output_in_kernels(
    name: str, launches: Sequence[Launch], kernels: CheckedKernels
) -> list[TensorComparison]:
    """Return the results of the kernels that write an output, or none if one is not dumped."""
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
    """Give a gap for inputs that are unusable, missing, too many, or described wrongly.

    `stored` are all dumped inputs, `given` those that have a partner, and `compared` the results.
    """
    if dumped.is_converted:
        return
    unusable = why_unusable(dumped)
    if unusable:
        yield Gap(unusable)
    if not expected.inputs:
        return
    if not compared:
        yield remark(f"the inputs went unchecked: {DUMP_MODE_ADVICE}")
    blank = [file for file in dumped.files if not any(each.size for each in file.tensors)]
    if blank:
        yield Gap(f"{blank[0].path} lists no tensor")
    # In graph mode a kernel also takes sizes and strides as tensors, under labels of its own.
    # So only a dump that aclnn wrote is held to the number of inputs, and to their labels.
    has_too_many = len(stored) > len(given) and dumped.from_view_offset
    has_too_few = len(given) < len(expected.inputs)
    if stored and (has_too_few or has_too_many):
        counts = f"{len(stored)} inputs, and {expected.label} has {len(expected.inputs)}"
        yield Gap(f"{dumped.label} has {counts}")
    for name, each in given.items():
        view = expected.inputs[name].descriptor
        rewritten = expected.rewrites.get(name, view)
        fits = _describes(each, view) or _describes(each, rewritten)
        if dumped.from_view_offset and not fits:
            yield Gap(f"{each.label} is not described as {name} is: {view}")


def _describes(stored: StoredTensor, tensor: Descriptor) -> bool:
    """Whether a dump's header agrees with a descriptor in dtype, format and storage shape."""
    return labels_agree(tensor.dtype, stored) and not contradiction(tensor, stored)


def _gaps_in_outputs(expected: ExpectedCall, dumped: DumpedCall, options: Options) -> Iterator[Gap]:
    """Give a gap if the dump has no outputs, or another number of them than expected."""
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
    """Give a gap for each unknown dtype number, unless the expected side is a dump with it too."""
    with_inputs = bool(expected.inputs)
    numbers = _unknown_dtype_numbers(dumped, with_inputs)
    if expected.source:
        numbers -= _unknown_dtype_numbers(expected.source, with_inputs)
    for number in numbers:
        yield Gap(f"{dumped.label} has a tensor of the unknown dtype {number}")


def _unknown_dtype_numbers(call: DumpedCall, with_inputs: bool) -> set[object]:
    """Return the dtype numbers that davsim does not know, of a call's and its kernels' outputs."""
    tensors = [each for part in (call, *call.kernels) for each in part.sides()[1]]
    if with_inputs:
        tensors += call.sides()[0]
    numbers = {(each.stated or {}).get("dtype_code") for each in tensors if each.dtype is None}
    return numbers - {None, 0}


def _undumped_launches(
    expected: ExpectedCall,
    dumped: DumpedCall,
    launches: Sequence[Launch],
    kernels: CheckedKernels,
    options: Options,
) -> Iterator[Gap]:
    """Give a gap if some expected launches are not among the dumped kernels.

    The gap blocks a match if the dump has only some of the model's kernels, or if the expected side
    is another dump. It is a remark if the call has no L0 files at all. There is none if the device
    ran other kernels in place of the model's.
    """
    absent = [each for each in launches if each not in kernels.by_launch]
    if not absent:
        return
    has_other_kernels = len(kernels.by_launch) < len(dumped.kernels)
    if expected.source or (dumped.is_aclnn and dumped.kernels and not has_other_kernels):
        yield Gap(f"{dumped.label} lacks the L0 files of {absent[0].name}", options.whole_calls)
    elif dumped.is_aclnn and not dumped.kernels and dumped.sides()[0]:
        yield remark(NO_L0_FILES)
