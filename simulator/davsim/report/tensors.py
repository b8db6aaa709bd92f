"""One compared tensor, as text."""

from collections.abc import Iterable, Iterator, Sequence

from davsim.compare import Block, Diagnosis, Difference, TensorComparison
from davsim.compare.results import Distance
from davsim.jobs import HOST, Hop, TilingField

from .text import Lines, plural, wrap

SYNTHETIC = "the dump is synthetic: davsim wrote it, so it says nothing about a device"
_BASES = {"logical": " as logical values", "digest": " by digest"}
_MOST_BLOCKS = 8


def findings_first(tensors: Iterable[TensorComparison]) -> list[TensorComparison]:
    """Sort tensors: the different ones first, and the equal ones last."""
    return sorted(tensors, key=lambda tensor: (tensor.verdict != "different", tensor.equal))


def tiling_remarks(fields: Sequence[TilingField]) -> Iterator[str]:
    """Say which tiling fields differ, which agree, and which were not judged."""
    for field in (each for each in fields if each.equal is False):
        where = "the kernel's binary has" if isinstance(field.actual, list) else "the dump has"
        yield f"tiling {field.name} is {field.expected} in the model, and {where} {field.actual}"
    agreeing = [field.name for field in fields if field.equal]
    if agreeing:
        yield f"tiling agrees in {', '.join(agreeing)}"
    for reason in dict.fromkeys(field.reason for field in fields if field.equal is None):
        names = (field.name for field in fields if field.reason == reason)
        yield f"tiling not judged in {', '.join(names)}: {reason}"


def tensor_lines(tensor: TensorComparison, indent: int = 2) -> Lines:
    """Show one tensor: its verdict, its findings and its details."""
    yield from wrap(f"{tensor.name}: {outcome(tensor)}", indent)
    if tensor.verdict == "different":
        yield from wrap(tensor.description, indent + 2)
    for finding in tensor.findings:
        yield from wrap(f"{finding.id}: {finding.observation}", indent + 2)
        yield from wrap(evidence(finding), indent + 4)
        yield from wrap(finding.advice and f"fix: {finding.advice}", indent + 4)
    for label, text in details(tensor):
        yield from wrap(f"{label}: {text}", indent + 2)


def outcome(tensor: TensorComparison) -> str:
    """Write the verdict on one tensor, with its counts."""
    compared, basis = plural(tensor.compared_bytes, "byte"), _BASES.get(tensor.basis or "", "")
    if tensor.verdict in ("equal", "not_compared"):
        return f"equal{basis}, {compared}" if tensor.equal else "not compared"
    if tensor.distance:
        return f"{tensor.verdict}: {_distance(tensor.distance)}"
    parts = []
    counts = tensor.counts
    if tensor.differing_bytes and counts:
        places = (
            ("data", counts.data),
            ("padding", counts.padding),
            ("outside the view", counts.outside),
        )
        where = ", ".join(f"{count:,} {place}" for place, count in places if count)
        verb = "differs" if tensor.differing_bytes == 1 else "differ"
        parts.append(f"{tensor.differing_bytes:,} of {compared} {verb} ({where})")
    if tensor.expected_size != tensor.actual_size:
        parts.append(f"{tensor.actual_size:,} bytes found, {tensor.expected_size:,} expected")
    if not parts and tensor.differing_bytes == 0:
        return "the bytes agree, and the label does not"
    return "; ".join(parts) or f"different{basis}"


def _distance(apart: Distance) -> str:
    elements = plural(apart.elements, "element")
    if apart.criterion == "bound":
        parts = [f"{apart.failing:,} of {elements} outside the error bound"]
    else:
        parts = [
            f"{apart.failing:,} of {elements} outside upstream's tolerance "
            f"({apart.allowed:,} allowed)"
        ]
    if apart.not_finite:
        parts.append(f"{apart.not_finite:,} NaN or infinite for a finite value")
    if apart.max_absolute is not None:
        parts.append(f"largest error {apart.max_absolute:.3g}")
    if apart.max_relative is not None:
        parts.append(f"largest relative error {apart.max_relative:.3g}")
    if apart.criterion == "bound":
        parts.append(
            f"{apart.upstream_failing:,} outside upstream's tolerance "
            f"({apart.upstream_allowed:,} allowed)"
        )
    return "; ".join(parts)


def evidence(finding: Diagnosis) -> str:
    """Say how far a finding is proved."""
    parts = []
    if finding.explained_bytes and finding.id != "isolated-bits":
        left = f"{finding.remaining_bytes:,} remain" if finding.remaining_bytes else "none remain"
        parts.append(
            f"That accounts for {plural(finding.explained_bytes, 'differing byte')}; {left}."
        )
    if finding.weak:
        parts.append("Weak: so few bytes could agree by chance.")
    if finding.ties:
        parts.append(f"The same bytes fit {', '.join(finding.ties)}.")
    if finding.better_shape:
        parts.append(f"A test with shape {list(finding.better_shape)} would tell them apart.")
    return " ".join(parts)


def details(tensor: TensorComparison) -> Iterator[tuple[str, str]]:
    """Yield the labelled lines that go under a tensor's findings."""
    first = tensor.first
    if first and tensor.verdict == "different":
        yield "first difference", _place(first)
        expected = held(first.expected_code, first.expected_value)
        both = f"expected {expected}, found {held(first.actual_code, first.actual_value)}"
        yield "codes", "; ".join(filter(None, [both, written_by(first)]))
    yield from (("differs", _block(block)) for block in tensor.blocks[:_MOST_BLOCKS])
    if len(tensor.blocks) > _MOST_BLOCKS:
        yield "differs", f"{len(tensor.blocks) - _MOST_BLOCKS:,} more runs, which --json lists"
    if tensor.counts and tensor.counts.never_written:
        yield (
            "ignored",
            f"differences in {plural(tensor.counts.never_written, 'never-written byte')}",
        )
    for spot in tensor.blind_spots:
        yield "could not see", f"{', '.join(spot.faults)} ({spot.reason})"
    yield from (("note", note) for note in tensor.notes)


def held(code: int | None, value: str | None) -> str:
    """Write a code with its value, such as `0x4 (2)`."""
    if code is None:
        return "nothing"
    return f"{code:#x} ({value})" if value else f"{code:#x}"


def _place(at: Difference) -> str:
    region = {"padding": "in the padding", "outside": "outside the view"}.get(at.region)
    parts = [f"byte {at.byte:,}"]
    if at.nibble:
        parts.append(f"{at.nibble} nibble")
    if region:
        parts.append(region)
    elif at.index is not None:
        parts.append(f"index {list(at.index)}")
    if at.storage_index is not None and at.storage_index != at.index:
        parts.append(f"storage index {list(at.storage_index)}")
    return ", ".join(parts)


def written_by(at: Difference | Hop) -> str:
    """Say who wrote a byte. The text is empty where no writer is known."""
    if not at.kernel:
        return ""
    numbers = (("step", at.step), ("core", at.core), ("thread", at.thread))
    known = ", ".join(f"{name} {number}" for name, number in numbers if number is not None)
    writer = f"written by {'the host' if at.kernel == HOST else at.kernel}"
    return f"{writer} ({known})" if known else writer


def _block(block: Block) -> str:
    parts = [f"bytes {block.start:,} to {block.stop - 1:,}"]
    if block.fractal_columns:
        first, last = block.fractal_columns
        which = f"columns {first} to {last}" if first < last else f"column {last}"
        parts.insert(0, f"fractal {which}")
    if block.first_index and block.last_index:
        parts.append(f"elements {list(block.first_index)} to {list(block.last_index)}")
    return ", ".join(parts)
