"""What a check finds, and the only function that turns that into a verdict."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from davsim.compare import MOST_PICTURES, TensorComparison, Verdict, overall
from davsim.files import DumpTree, TensorFile

from .tiling import TilingField

INPUT_DIFFERS = "the input {} differs too"
_TENSOR_SUFFIXES = {".bin", ".npy", ".npz", ".pt", ".pth", ".safetensors"}


class Gap(NamedTuple):
    """One thing that could not be judged, and why.

    With `blocks_match`, the verdict cannot be `equal` or `close`. Without it, it is only a remark.
    """

    reason: str
    blocks_match: bool = True


def remark(text: str) -> Gap:
    """Make a gap that is reported, but does not block a match.

    It is for what lies outside the scope, or is covered by other evidence.
    """
    return Gap(text, blocks_match=False)


class KernelComparison(msgspec.Struct, frozen=True, kw_only=True):
    """The result of comparing one dumped kernel's L0 files with one launch of the model."""

    kernel: str
    path: str
    inputs: tuple[TensorComparison, ...] = ()
    outputs: tuple[TensorComparison, ...] = ()
    tiling: tuple[TilingField, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """The verdict on what the kernel wrote, and on its tiling."""
        return verdict([CheckedCall(outputs=self.outputs, tiling=self.tiling)])


class PairedCall(msgspec.Struct, frozen=True, kw_only=True):
    """The report on one pair: an expected call, and its partner in a dump or a trace.

    The results for the outputs are not here. They are in the comparison's `tensors`.
    """

    call: int
    op: str
    path: str
    inputs_differ: tuple[str, ...] = ()
    first_divergent_kernel: str | None = None
    kernels: tuple[KernelComparison, ...] = ()
    tiling: tuple[TilingField, ...] = ()
    message: str | None = None
    time: int = 0
    """When it was dumped, in microseconds since 1970. In a trace, its number."""
    verdict: Verdict | None = None
    """None where only a kernel's binary was seen, and it agrees."""
    tensors: tuple[int, ...] = ()
    """The indices of this call's tensors in the comparison's `tensors`."""
    inputs: tuple[TensorComparison, ...] = ()
    """Between two traces, the inputs that differ, with their faults."""
    differences: tuple[str, ...] = ()
    follows: dict[str, int] = {}
    """For each input that differs because an earlier call's output did: that call."""
    on_own_inputs: Verdict | None = None
    """For a dumped call whose inputs differ: whether its outputs are right for those."""
    expected_call: int | None = None
    """Its number in the expected trace or dump, as `inspect` prints it and `cut` takes it."""
    actual_call: int | None = None
    """Its number in the actual trace or dump."""
    label: str | None = None
    """From `Device.label`."""

    @property
    def is_downstream(self) -> bool:
        """Whether it differs only because an earlier call's output did."""
        if self.on_own_inputs == "different" or self.differences:
            return False
        return bool(self.follows) and len(self.follows) == len(self.inputs_differ)

    def replace(self, **fields: Any) -> "PairedCall":
        """Return a copy with some fields changed."""
        return msgspec.structs.replace(self, **fields)


class CheckedCall(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that was found about one call. `verdict` turns it into a verdict.

    Tensors and files that belong to no call are reported in this form too.
    """

    inputs: tuple[TensorComparison, ...] = ()
    outputs: tuple[TensorComparison, ...] = ()
    kernels: tuple[KernelComparison, ...] = ()
    tiling: tuple[TilingField, ...] = ()
    differences: tuple[str, ...] = ()
    """Findings that lie in no tensor's bytes, such as another attribute or another status."""
    refused_alike: bool = False
    """The card and the model both refuse the call with the same status. That counts as a match."""
    gaps: tuple[Gap, ...] = ()
    synthetic: bool = False
    """davsim wrote a file that took part."""
    paired: PairedCall | None = None
    not_modelled: str | None = None
    """The op of a dumped call that davsim does not know. It does not decide the verdict."""

    def replace(self, **fields: Any) -> "CheckedCall":
        """Return a copy with some fields changed."""
        return msgspec.structs.replace(self, **fields)

    @property
    def tensors(self) -> tuple[TensorComparison, ...]:
        """The tensors that a report lists: the call's inputs and outputs.

        If none of those differs, the tensors that differ in its kernels are added.
        """
        own = self.inputs + self.outputs
        if overall(own) == "different":
            return own
        return own + tuple(self._wrong_in_kernels())

    def _wrong_in_kernels(self) -> Iterator[TensorComparison]:
        """Yield each kernel tensor that differs, with the kernel in its name."""
        for kernel in self.kernels:
            for when, side in (("before", kernel.inputs), ("after", kernel.outputs)):
                for each in side:
                    if each.verdict == "different":
                        yield each.replace(name=f"{each.name} {when} {kernel.kernel}")

    @property
    def every_tiling(self) -> tuple[TilingField, ...]:
        """The tiling fields of the call itself and of all its kernels."""
        return self.tiling + tuple(field for kernel in self.kernels for field in kernel.tiling)

    @property
    def findings(self) -> list[str]:
        """Each thing that is wrong, in a few words."""
        names = [each.name for each in self.tensors if each.verdict == "different"]
        names += [f"tiling {each.name}" for each in self.every_tiling if each.equal is False]
        if not names:
            return list(self.differences)
        verb = "differs" if len(names) == 1 else "differ"
        return [f"{', '.join(names)} {verb}", *self.differences]

    @property
    def obstacles(self) -> list[str]:
        """The reasons why the call cannot be a match, although nothing need be wrong with it.

        They are the gaps that block a match, and the outputs that were not compared. An output
        whose bytes are arbitrary on a device has nothing to compare, so it is no obstacle.
        """
        reasons = [gap.reason for gap in self.gaps if gap.blocks_match]
        kernel_outputs = [each for kernel in self.kernels for each in kernel.outputs]
        for output in (*self.outputs, *kernel_outputs):
            if output.verdict == "not_compared" and not output.arbitrary:
                reasons.append(f"{output.name}: {output.notes[0]}")
        return reasons


def verdict(checked: Iterable[CheckedCall]) -> Verdict:
    """Return the one verdict on some checked calls. The first line that applies decides.

    - `different` if any call has a finding.
    - `not_compared` if any call has an obstacle.
    - If no output was compared: `equal` if both sides refuse a call alike, else `not_compared`.
    - `close` if an output of a call or of a kernel agrees only within its tolerance.
    - `equal` otherwise.
    """
    calls = list(checked)
    if any(call.findings for call in calls):
        return "different"
    if any(call.obstacles for call in calls):
        return "not_compared"
    of_outputs = overall(output for call in calls for output in call.outputs)
    if of_outputs == "not_compared":
        return "equal" if any(call.refused_alike for call in calls) else "not_compared"
    kernels = [kernel for call in calls for kernel in call.kernels]
    if overall(output for kernel in kernels for output in kernel.outputs) == "close":
        return "close"
    return of_outputs


def with_few_pictures(checked: Iterable[CheckedCall]) -> Iterator[CheckedCall]:
    """Yield the calls, and drop their pictures once `MOST_PICTURES` are kept.

    A page has room for no more, and each picture takes megabytes of memory.
    """
    kept = 0
    for call in checked:
        if kept >= MOST_PICTURES:
            call = call.replace(
                inputs=without_pictures(call.inputs), outputs=without_pictures(call.outputs)
            )
        kept += sum(each.picture is not None for each in call.inputs + call.outputs)
        yield call


def without_pictures(tensors: Iterable[TensorComparison]) -> tuple[TensorComparison, ...]:
    """Return the results with their pictures dropped."""
    return tuple(each.replace(picture=None) for each in tensors)


def left_open(*reasons: str) -> CheckedCall:
    """Make a result that has only these gaps, and so cannot be a match."""
    return CheckedCall(gaps=tuple(map(Gap, reasons)))


def state_of(files: Iterable[TensorFile]) -> CheckedCall:
    """Report the state of some files: damage, warnings, and whether davsim wrote one.

    Damage blocks a match. A warning does not.
    """
    gaps, synthetic = [], False
    for file in files:
        gaps += [remark(f"{file.path.name}: {warning}") for warning in file.warnings]
        if file.damage:
            gaps.append(Gap(f"{file.path.name}: {file.damage}"))
        synthetic |= bool(file.origin and file.origin.synthetic)
    return CheckedCall(gaps=tuple(gaps), synthetic=synthetic)


def state_of_tree(tree: DumpTree) -> CheckedCall:
    """Give a gap for each file of a tree that cannot be read.

    It blocks a match if the file may hold tensors, or a call whose op is unknown. A call that has
    a name reports its own files.
    """
    of_unnamed_calls = {e.path for call in tree.calls if not call.name for e in call.unreadable}
    gaps = []
    for file in tree.unreadable:
        in_scope = file.path in of_unnamed_calls or file.path.suffix in _TENSOR_SUFFIXES
        gaps.append(Gap(file.message, blocks_match=in_scope))
    return CheckedCall(gaps=tuple(gaps))
