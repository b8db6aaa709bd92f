"""Holds the L0 files of a call against the launches that it should have made."""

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
    results: list[KernelComparison]
    by_launch: dict[Launch, KernelComparison]
    gaps: list[Gap]


def check_kernels(
    launches: Sequence[Launch], call: DumpedCall, arguments: Arguments, options: Options
) -> CheckedKernels:
    """Judge every dumped kernel of a call, or give the reason why it cannot be judged."""
    checked = CheckedKernels([], {}, [])
    has_inputs = any(part.sides()[0] for part in (call, *call.kernels))
    is_complete = len(call.kernels) == len(launches) and all(e.sides()[1] for e in call.kernels)
    written: dict[str, StoredTensor] = {}
    for place, dumped in enumerate(call.kernels):
        inputs, outputs = dumped.sides()
        if has_inputs and not inputs:
            checked.gaps.append(Gap(f"{dumped.label} has no inputs", options.whole_calls))
        if not outputs:
            checked.gaps.append(Gap(f"{dumped.label} has no outputs", options.whole_calls))
            continue
        if unusable := why_unusable(dumped):
            checked.gaps.append(Gap(unusable))
            continue
        fitting = launches_like(dumped, launches)
        if fitting:
            free = [each for each in fitting if each not in checked.by_launch]
            # Where a kernel is lost or repeated, the order does not say which namesake this is.
            likely = free[:1] if free and is_complete else free + fitting[::-1]
            launch, result = _first_that_agrees(likely, dumped, written, options)
            written[launch.outputs[0].name] = outputs[0]
            checked.gaps.extend(_gaps_of(launch, dumped, result, launch in checked.by_launch))
            checked.by_launch.setdefault(launch, result)
            checked.results.append(result)
        elif by_address := _against_arguments(dumped, call.kernels[place + 1 :], arguments):
            checked.results.append(by_address)
        else:
            checked.gaps.append(Gap(f"the model has no launch for {dumped.label}"))
    return checked


def why_unusable(kernel: DumpedCall) -> str | None:
    """Why the payloads of a kernel can prove nothing, if that is so."""
    inputs, outputs = kernel.sides()
    for each in (*inputs, *outputs):
        if each.misshapen and each.load:
            return f"{each.label} does not fit its header: {each.note}"
    if kernel.origin.after_fault and inputs and inputs[-1].load and not inputs[-1].payload().any():
        return blank_after_fault(f"the input of {kernel.label}")
    return None


def _can_be_named(name: str | None, launch: Launch) -> bool:
    others = launch.kernel.stands_for if launch.kernel else ()
    return any(names_kernel(name, each) for each in (launch.name, *others))


def launches_like(dumped: DumpedCall, launches: Sequence[Launch]) -> list[Launch]:
    """The launches that a dumped kernel can be, by its name and its output, in their order."""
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
    """The first launch that the dumped kernel does not contradict, or else the very first."""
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
    """`written` has the outputs of the call's earlier kernels, by their names."""
    inputs, outputs = dumped.sides()
    expected = launch.outputs
    if launch.copy_of:
        source = inputs[-1] if inputs else written.get(launch.inputs[-1].name)
        if source and source.load:
            expected = (launch.copy_of(source.payload()),)
    labels = [launch.shown, *(each.descriptor for each in expected[1:])]
    rows = zip(expected, labels, outputs, strict=False)
    return KernelComparison(
        kernel=launch.name,
        path=dumped.label,
        inputs=tuple(_inputs(launch, _sources(launch, dumped), options)),
        outputs=tuple(_output(*row, options) for row in rows),
        tiling=compare_tiling(launch.kernel, dumped),
    )


def _sources(launch: Launch, dumped: DumpedCall) -> Sequence[StoredTensor]:
    if launch.kernel is None:
        return dumped.sources
    inputs = dumped.sides()[0]
    return inputs[1:] if launch.kernel.output_is_input else inputs


def _gaps_of(
    launch: Launch, dumped: DumpedCall, result: KernelComparison, is_repeat: bool
) -> Iterator[Gap]:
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


def _output(
    expected: Expected, shown: Descriptor, stored: StoredTensor, options: Options
) -> TensorComparison:
    size = expected.descriptor.nbytes
    result = compare_bytes(expected, _at_most(stored, size), options.quick())
    return without_step(with_labels(result, shown, _at_most(stored, shown.nbytes)))


def _at_most(stored: StoredTensor, size: int) -> StoredTensor:
    return leading(stored, size) if stored.used_size > size else stored


def _inputs(
    launch: Launch, dumped: Sequence[StoredTensor], options: Options
) -> list[TensorComparison]:
    """Inputs go by their bytes, since releases differ in their order, and then by their size."""
    waiting = [unlabelled(each) for each in dumped]
    results: dict[int, TensorComparison] = {}
    for must_agree in (True, False):
        for place, expected in enumerate(launch.inputs):
            size = expected.descriptor.nbytes
            large_enough = [each for each in waiting if each.size >= size and place not in results]
            for each in sorted(large_enough, key=lambda each: each.size):
                result = compare_bytes(expected, leading(each, size), options, diagnose=False)
                if result.verdict in ("equal", "close") or not must_agree:
                    results[place] = result
                    waiting = [other for other in waiting if other is not each]
                    break
    return [results[place] for place in sorted(results)]


def _against_arguments(
    dumped: DumpedCall, later: Sequence[DumpedCall], arguments: Arguments
) -> KernelComparison | None:
    """A kernel that the model does not launch is judged where it last writes a call's output.

    Its tensors must then be those of the L2 files at the same addresses, which are judged.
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
    names = {each.address: name for name, each in arguments.items() if each.address and each.load}
    results = []
    for stored in tensors:
        if stored.address in names:
            argument = arguments[names[stored.address]]
            size = min(argument.size, stored.size)
            expected = Expected(
                name=names[stored.address],
                descriptor=Descriptor.of(DType.UINT8, (size,)),
                load=leading(argument, size).load,
            )
            results.append(compare_bytes(expected, leading(unlabelled(stored), size), Options()))
    return tuple(results)
