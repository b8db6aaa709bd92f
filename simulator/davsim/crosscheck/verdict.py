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
    """Something that could not be judged. It is returned, never set on a shared object."""

    reason: str
    blocks_match: bool = True


def remark(text: str) -> Gap:
    """A gap that is worth telling, but lies outside the scope or is covered by other evidence."""
    return Gap(text, blocks_match=False)


class KernelComparison(msgspec.Struct, frozen=True, kw_only=True):
    """One launch of the model against the L0 files of one dumped kernel."""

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
    """An expected call, and what its partner in a dump or a trace shows besides the outputs."""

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
    """The places of its own in the comparison's `tensors`."""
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
    """The same in the actual one."""
    label: str | None = None
    """From `Device.label`."""

    @property
    def is_downstream(self) -> bool:
        """Whether it differs only because an earlier call's output did."""
        is_wrong_itself = self.on_own_inputs == "different" or bool(self.differences)
        return 0 < len(self.follows) == len(self.inputs_differ) and not is_wrong_itself

    def replace(self, **fields: Any) -> "PairedCall":
        return msgspec.structs.replace(self, **fields)


class CheckedCall(msgspec.Struct, frozen=True, kw_only=True):
    """What was found of one call. Loose tensors and unpaired files give one of these too."""

    inputs: tuple[TensorComparison, ...] = ()
    outputs: tuple[TensorComparison, ...] = ()
    kernels: tuple[KernelComparison, ...] = ()
    tiling: tuple[TilingField, ...] = ()
    differences: tuple[str, ...] = ()
    """Findings that lie in no tensor's bytes, such as another attribute or another status."""
    refused_alike: bool = False
    """A card and the model refuse the call with one status, which is all that there is to judge."""
    gaps: tuple[Gap, ...] = ()
    synthetic: bool = False
    """davsim wrote a file that took part."""
    paired: PairedCall | None = None
    not_modelled: str | None = None
    """The op of a dumped call that davsim does not know. It does not decide the verdict."""

    def replace(self, **fields: Any) -> "CheckedCall":
        return msgspec.structs.replace(self, **fields)

    @property
    def tensors(self) -> tuple[TensorComparison, ...]:
        """The tensors for a report. A kernel's are added when nothing else shows its fault."""
        own = self.inputs + self.outputs
        if overall(own) == "different":
            return own
        return own + tuple(self._wrong_in_kernels())

    def _wrong_in_kernels(self) -> Iterator[TensorComparison]:
        for kernel in self.kernels:
            for when, side in (("before", kernel.inputs), ("after", kernel.outputs)):
                for each in side:
                    if each.verdict == "different":
                        yield each.replace(name=f"{each.name} {when} {kernel.kernel}")

    @property
    def every_tiling(self) -> tuple[TilingField, ...]:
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
        """Each thing in scope that was not judged. An output counts whether or not it has a gap."""
        outputs = self.outputs + tuple(each for kernel in self.kernels for each in kernel.outputs)
        unjudged = [e for e in outputs if e.verdict == "not_compared" and not e.arbitrary]
        reasons = [gap.reason for gap in self.gaps if gap.blocks_match]
        return reasons + [f"{each.name}: {each.notes[0]}" for each in unjudged]


def verdict(checked: Iterable[CheckedCall]) -> Verdict:
    """Any finding stands. Agreement counts only if nothing is unjudged, and an output agrees."""
    calls = list(checked)
    if any(call.findings for call in calls):
        return "different"
    if any(call.obstacles for call in calls):
        return "not_compared"
    agreed = overall(output for call in calls for output in call.outputs)
    if agreed == "not_compared":
        return "equal" if any(call.refused_alike for call in calls) else "not_compared"
    in_kernels = (each for call in calls for kernel in call.kernels for each in kernel.outputs)
    return "close" if overall(in_kernels) == "close" else agreed


def with_few_pictures(checked: Iterable[CheckedCall]) -> Iterator[CheckedCall]:
    """A page has room for only the first pictures, and each takes megabytes of memory."""
    kept = 0
    for call in checked:
        if kept >= MOST_PICTURES:
            call = call.replace(
                inputs=without_pictures(call.inputs), outputs=without_pictures(call.outputs)
            )
        kept += sum(each.picture is not None for each in call.inputs + call.outputs)
        yield call


def without_pictures(tensors: Iterable[TensorComparison]) -> tuple[TensorComparison, ...]:
    return tuple(each.replace(picture=None) for each in tensors)


def left_open(*reasons: str) -> CheckedCall:
    return CheckedCall(gaps=tuple(map(Gap, reasons)))


def state_of(files: Iterable[TensorFile]) -> CheckedCall:
    """What reading some files showed: their damage, their oddities, and who wrote them."""
    gaps, synthetic = [], False
    for file in files:
        gaps += [remark(f"{file.path.name}: {warning}") for warning in file.warnings]
        if file.damage:
            gaps.append(Gap(f"{file.path.name}: {file.damage}"))
        synthetic |= bool(file.origin and file.origin.synthetic)
    return CheckedCall(gaps=tuple(gaps), synthetic=synthetic)


def state_of_tree(tree: DumpTree) -> CheckedCall:
    """The files of a tree that cannot be read. One that may hold tensors or calls is in scope."""
    in_scope = {each.path for call in tree.calls if not call.name for each in call.unreadable}
    gaps = (
        Gap(each.message, each.path in in_scope or each.path.suffix in _TENSOR_SUFFIXES)
        for each in tree.unreadable
    )
    return CheckedCall(gaps=tuple(gaps))
