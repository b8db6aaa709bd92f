"""Compares the L0 files of a call with the launches that it should have made."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from davsim.compare import Expected, TensorComparison
from davsim.compare.labels import contradiction
from davsim.files import DumpedCall, StoredTensor
from davsim.model import Descriptor, DType

from .launches import Launch
from .names import names_kernel, plain_name
from .rebuilt import Options, blank_after_fault
from .tensors import compare_bytes, leading, unlabelled, with_labels, without_step
from .tiling import compare_tiling
from .verdict import Gap, KernelComparison


class Arguments(NamedTuple):
    """The tensors of a call's L2 files, by the names that a report gives them."""

    inputs: Mapping[str, StoredTensor]
    outputs: Mapping[str, StoredTensor]


class CheckedKernels(NamedTuple):
    """The results for the dumped kernels of one call."""

    results: list[KernelComparison]
    by_launch: dict[Launch, KernelComparison]
    """For each launch that has a dumped kernel: the result for the first such kernel."""
    gaps: list[Gap]


def check_kernels(
    launches: Sequence[Launch], call: DumpedCall, arguments: Arguments, options: Options
) -> CheckedKernels:
    """Judge every dumped kernel of a call, or give the reason why it cannot be judged."""
    checked = CheckedKernels([], {}, [])
    has_inputs = any(part.sides()[0] for part in (call, *call.kernels))
    is_complete = len(call.kernels) == len(launches) and all(e.sides()[1] for e in call.kernels)
    written: dict[str, StoredTensor] = {}
    for index, dumped in enumerate(call.kernels):
        inputs, outputs = dumped.sides()
        if has_inputs and not inputs:
            checked.gaps.append(Gap(f"{dumped.label} has no inputs", options.whole_calls))
        if not outputs:
            checked.gaps.append(Gap(f"{dumped.label} has no outputs", options.whole_calls))
            continue
        unusable = why_unusable(dumped)
        if unusable:
            checked.gaps.append(Gap(unusable))
            continue

        fitting = launches_like(dumped, launches)
        if not fitting:
            by_address = _against_arguments(dumped, call.kernels[index + 1 :], arguments)
            if by_address:
                checked.results.append(by_address)
            else:
                checked.gaps.append(Gap(f"the model has no launch for {dumped.label}"))
            continue

        unused = [each for each in fitting if each not in checked.by_launch]
        # In a complete dump, the order says which launch this is. Otherwise it may be any of them.
        candidates = unused[:1] if unused and is_complete else unused + fitting[::-1]
        launch, result = _first_that_agrees(candidates, dumped, written, options)
        written[launch.outputs[0].name] = outputs[0]
        checked.gaps.extend(_gaps_in_kernel(launch, dumped, result, launch in checked.by_launch))
        checked.by_launch.setdefault(launch, result)
        checked.results.append(result)
    return checked


def why_unusable(kernel: DumpedCall) -> str | None:
    """Return the reason why a kernel's payloads can prove nothing, or None if they can."""
    inputs, outputs = kernel.sides()
    for each in (*inputs, *outputs):
        if each.misshapen and each.load:
            return f"{each.label} does not fit its header: {each.note}"
    if kernel.origin.after_fault and inputs and inputs[-1].load and not inputs[-1].payload().any():
        return blank_after_fault(f"the input of {kernel.label}")
    return None


def _can_be_named(name: str | None, launch: Launch) -> bool:
    """Whether a dump may give this name to the launch, or to a kernel that it stands for."""
    others = launch.kernel.stands_for if launch.kernel else ()
    return any(names_kernel(name, each) for each in (launch.name, *others))


def launches_like(dumped: DumpedCall, launches: Sequence[Launch]) -> list[Launch]:
    """Return the launches that a dumped kernel can be, by its name and its first output.

    They keep their order. Those that the output's header describes are preferred.
    """
    named = [each for each in launches if _can_be_named(dumped.name, each) and each.outputs]
    outputs = dumped.sides()[1]
    if not outputs:
        return []
    output = outputs[0]
    if dumped.name and len(named) == 1 and output.size > named[0].shown.nbytes:
        return named  # A dump may have a view's whole storage.
    sized = [each for each in named if each.shown.nbytes in (output.size, output.used_size)]
    described = [each for each in sized if contradiction(each.shown, output) is None]
    return described or sized


def _first_that_agrees(
    launches: Sequence[Launch],
    dumped: DumpedCall,
    written: Mapping[str, StoredTensor],
    options: Options,
) -> tuple[Launch, KernelComparison]:
    """Return the first launch that the dumped kernel does not contradict, with the result.

    If it contradicts all of them, return the first launch.
    """
    tried = []
    for launch in dict.fromkeys(launches):
        result = _against_launch(launch, dumped, written, options)
        if result.verdict != "different":
            return launch, result
        tried.append((launch, result))
    return tried[0]


def _against_launch(
    launch: Launch, dumped: DumpedCall, written: Mapping[str, StoredTensor], options: Options
) -> KernelComparison:
    """Compare a dumped kernel with one launch: its inputs, its outputs and its tiling.

    A copy of a reference value must be exact, so its output is compared with the bytes that the
    device copied. If its inputs are not dumped, those come from `written`, which has the outputs of
    the call's earlier kernels by name.
    """
    inputs, outputs = dumped.sides()
    expected = launch.outputs
    if launch.copy_of:
        source = inputs[-1] if inputs else written.get(launch.inputs[-1].name)
        if source and source.load:
            expected = (launch.copy_of(source.payload()),)
    descriptors = [launch.shown, *(each.descriptor for each in expected[1:])]
    rows = zip(expected, descriptors, outputs, strict=False)
    return KernelComparison(
        kernel=launch.name,
        path=dumped.label,
        inputs=tuple(_compare_inputs(launch, _sources(launch, dumped), options)),
        outputs=tuple(
            _compare_output(each, shown, stored, options) for each, shown, stored in rows
        ),
        tiling=compare_tiling(launch.kernel, dumped),
    )


def _sources(launch: Launch, dumped: DumpedCall) -> Sequence[StoredTensor]:
    """Return a dumped kernel's inputs, without its output if that is passed as an input too."""
    if launch.kernel is None:
        return dumped.sources
    inputs = dumped.sides()[0]
    return inputs[1:] if launch.kernel.output_is_input else inputs


def _gaps_in_kernel(
    launch: Launch, dumped: DumpedCall, result: KernelComparison, is_repeat: bool
) -> Iterator[Gap]:
    """Give a gap if a kernel is repeated, has too many or too few tensors, or an unjudged input."""
    inputs, outputs = dumped.sides()
    if is_repeat:
        yield Gap(f"{dumped.label} repeats a kernel that the call launches once")
    if len(outputs) != len(launch.outputs):
        yield Gap(f"{dumped.label} has {len(outputs)} outputs, and needs {len(launch.outputs)}")
    if inputs and len(result.inputs) < len(launch.inputs):
        yield Gap(f"an input of {dumped.label} is missing")
    for tensor, found in zip(launch.inputs, result.inputs, strict=False):
        if not tensor.exact and found.verdict == "not_compared":
            yield Gap(f"{found.name} before {launch.name}: {found.notes[0]}")
    # In graph mode a kernel also takes sizes and strides as tensors. aclnn leaves those out.
    if dumped.from_view_offset and 0 < len(launch.inputs) < len(_sources(launch, dumped)):
        yield Gap(f"{dumped.label} has more inputs than the kernel takes")


def _compare_output(
    expected: Expected, shown: Descriptor, stored: StoredTensor, options: Options
) -> TensorComparison:
    """Compare a kernel's output: its bytes with `expected`, and its header with `shown`."""
    size = expected.descriptor.nbytes
    result = compare_bytes(expected, _at_most(stored, size), options.quick())
    return without_step(with_labels(result, shown, _at_most(stored, shown.nbytes)))


def _at_most(stored: StoredTensor, size: int) -> StoredTensor:
    """Cut a payload to `size` bytes if its tensor is longer."""
    return leading(stored, size) if stored.used_size > size else stored


def _compare_inputs(
    launch: Launch, dumped: Sequence[StoredTensor], options: Options
) -> list[TensorComparison]:
    """Compare a kernel's inputs, whose order differs between releases of CANN.

    First, each expected input takes a dumped one that agrees with it. Then each of the others
    takes the smallest one left that is large enough. An input that finds none has no result.
    """
    waiting = sorted(map(unlabelled, dumped), key=lambda each: each.size)
    results: dict[int, TensorComparison] = {}
    for must_agree in (True, False):
        for index, expected in enumerate(launch.inputs):
            if index in results:
                continue
            size = expected.descriptor.nbytes
            large_enough = [each for each in waiting if each.size >= size]
            for each in large_enough:
                result = compare_bytes(expected, leading(each, size), options, diagnose=False)
                if result.verdict in ("equal", "close") or not must_agree:
                    results[index] = result
                    waiting = [other for other in waiting if other is not each]
                    break
    return [results[index] for index in sorted(results)]


def _against_arguments(
    dumped: DumpedCall, later: Sequence[DumpedCall], arguments: Arguments
) -> KernelComparison | None:
    """Judge a kernel that the model does not launch by the call's L2 files, or return None.

    That is possible if each of its outputs is an output of the call, and no `later` kernel writes
    there again. Its tensors must then equal those of the L2 files at the same addresses. It can
    pass only if each of its inputs is another input of the call.
    """
    outputs = dumped.sides()[1]
    rewritten = {each.address for kernel in later for each in kernel.tensors("output")}
    last_written = {each.address for each in outputs} - rewritten
    read = _at_same_address(dumped.sources, arguments.inputs)
    written = _at_same_address(outputs, arguments.outputs)
    if not len(written) == len(last_written) == len(outputs):
        return None
    name = plain_name(dumped.name or "")
    result = KernelComparison(kernel=name, path=dumped.label, inputs=read, outputs=written)
    reads_each_once = len({each.name for each in read}) == len(dumped.sources)
    return result if reads_each_once or result.verdict == "different" else None


def _at_same_address(
    tensors: Sequence[StoredTensor], arguments: Mapping[str, StoredTensor]
) -> tuple[TensorComparison, ...]:
    """Compare each tensor with the argument that lies at its address, if there is one."""
    names = {each.address: name for name, each in arguments.items() if each.address and each.load}
    results = []
    for stored in tensors:
        if stored.address in names:
            argument = arguments[names[stored.address]]
            size = min(argument.used_size, stored.used_size)
            expected = Expected(
                name=names[stored.address],
                descriptor=Descriptor.of(DType.UINT8, (size,)),
                load=leading(argument, size).load,
            )
            results.append(compare_bytes(expected, leading(unlabelled(stored), size), Options()))
    return tuple(results)
