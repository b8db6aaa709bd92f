"""Pairs and checks the tensors that belong to no call: by `NAME=FILE`, by name, or by size."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from davsim.compare import Expected, TensorComparison, compare_traced, not_compared
from davsim.files import StoredTensor, open_file, split_spec
from davsim.model import DType, InputError, listed, name_key, tensor_named

from ..expected import Description
from ..history import History
from ..plugin import Match, Reference
from ..rebuilt import Options
from ..references import Contents, Opened, contents_of
from ..tensors import compare_bytes, with_labels
from ..verdict import CheckedCall, Gap

_ARGUMENT = re.compile(r"\.((?:in|out)put\.\d+)\b")


class Actual(NamedTuple):
    """One ACTUAL argument: `[PARTNER=]PATH[:NAME]`."""

    partner: str | None
    path: Path
    name: str | None

    @classmethod
    def parse(cls, spec: str | Path) -> "Actual":
        """Split an argument into its parts. An `=` in the name of an existing file stays in it."""
        path, name = split_spec(spec)
        partner, equals, rest = str(spec).partition("=")
        if equals and not os.path.exists(path):  # noqa: PTH110 (it takes a name that is too long)
            return cls(partner, *split_spec(rest))
        return cls(None, path, name)


def check_matches(
    matches: Iterable[Match | TensorComparison], opened: Opened, said: Description, options: Options
) -> Iterator[CheckedCall]:
    """Compare each pair. A `TensorComparison` is a result that the pairing itself has reached.

    An input that was compared is reported as an input, so that its agreement alone is no match.
    """
    reference = opened.reference
    for result in matches:
        if isinstance(result, Match):
            result = _compare_match(result, opened, said, options)
        is_traced_input = reference.history is not None and result.name not in reference.sizes
        is_input = is_traced_input or result.name in reference.inputs
        if is_input and result.verdict != "not_compared":
            yield CheckedCall(inputs=(result,))
        else:
            yield CheckedCall(outputs=(result,))


def _compare_match(
    match: Match, opened: Opened, said: Description, options: Options
) -> TensorComparison:
    """Compare the bytes of one pair, and a dumped output's labels if the right ones are known."""
    expected, actual, start, notes = match
    if isinstance(actual, Expected):
        expected = replace(expected, rtol=options.rtol, atol=options.atol)
        return compare_traced(expected, actual, picture=options.pictures)
    if said.dtype and actual.dtype is None:
        actual = replace(actual, dtype=DType.parse(said.dtype))
    result = compare_bytes(expected, actual, options, start)
    own = opened.contents.tensors.get(expected.name) if opened.contents else None
    knows_the_labels = own is None or (own.role == "output" and own.stated and own.format)
    if knows_the_labels and actual.role == "output":
        result = with_labels(result, expected.descriptor, actual)
    return result.replace(notes=result.notes + notes)


def match_in_trace(reference: Reference, actual: Actual) -> Match:
    """Pair the one tensor of another trace that the user names."""
    name = actual.partner or actual.name
    if name is None:
        raise InputError(f"say which tensor of {actual.path} is meant: NAME={actual.path}:NAME")
    other = History(actual.path)
    return Match(reference.expected(name, None), other.expected(other.find(actual.name or name)))


def against_files(
    opened: Opened, actual: Actual, said: Description, options: Options
) -> Iterator[CheckedCall]:
    """Compare a file or a folder of tensors with the expected side."""
    contents = contents_of(actual.path)
    yield from contents.state
    tensors = contents.tensors
    if actual.name is not None and actual.path.is_dir():
        tensors = {actual.name: tensors[tensor_named(actual.name, tensors, actual.path)]}
    elif actual.name is not None:
        tensors = {actual.name: open_file(actual.path).tensor(actual.name)}
    partners = _partners(opened.reference, actual, tensors)
    matches = [Match(opened.reference.expected(name, each), each) for name, each in partners]
    yield from check_matches(matches, opened, said, options)
    if actual.partner is None and actual.name is None:
        yield _left_over(opened, opened.reference.sizes, contents, partners)


def check_other_files(
    opened: Opened, folder: Path, said: Description, options: Options
) -> Iterator[CheckedCall]:
    """Compare the tensor files that belong to no call in two dump folders. They pair by name."""
    assert opened.contents is not None
    contents = contents_of(folder)
    ours, theirs = _tensors_outside_calls(opened.contents), _tensors_outside_calls(contents)
    partners = [(name, each) for name, each in theirs.items() if name in ours]
    matches = [Match(opened.reference.expected(name, each), each) for name, each in partners]
    yield from contents.state
    yield from check_matches(matches, opened, said, options)
    yield _left_over(opened, ours, contents._replace(tensors=theirs), partners)


def _tensors_outside_calls(contents: Contents) -> dict[str, StoredTensor]:
    """Return a folder's tensors whose files belong to no dumped call."""
    in_calls = {path for call in contents.calls.values() for path in call.paths}
    return {name: each for name, each in contents.tensors.items() if each.path not in in_calls}


def _partners(
    reference: Reference, actual: Actual, tensors: dict[str, StoredTensor]
) -> list[tuple[str, StoredTensor]]:
    """Return the stored tensors that have a partner, each with that partner's name.

    `NAME=FILE` decides first, then equal names. Without those, one side must have only one tensor,
    or else this raises `InputError`.
    """
    if actual.partner is not None:
        return [(actual.partner, _tensor_meant(reference, actual.partner, tensors, actual.path))]
    by_name = list(_pair_by_name(reference, tensors))
    if by_name:
        return by_name
    if len(tensors) == 1:
        (stored,) = tensors.values()
        return [(_partner_by_size(reference, stored), stored)]
    if len(reference.sizes) == 1:
        (name,) = reference.sizes
        return [(name, _tensor_meant(reference, name, tensors, actual.path))]
    raise InputError(
        f"no tensor of {actual.path} ({listed(tensors)}) has the name of one in "
        f"{reference.path} ({listed(reference.sizes)}); pair them with NAME=FILE:NAME"
    )


def _left_over(
    opened: Opened,
    names: Iterable[str],
    contents: Contents,
    partners: list[tuple[str, StoredTensor]],
) -> CheckedCall:
    """Report the tensors of either side that have no partner.

    A folder, and a file of the expected side's own kind, should have every expected output. Two
    sides of one kind should have the same tensors. Otherwise the user has named what counts.
    """
    reference = opened.reference
    is_same_kind = opened.contents is not None and opened.contents.kind == contents.kind
    paired_names, used = {name for name, _ in partners}, {id(each) for _, each in partners}
    missing = [
        not_compared(name, "the other side has no tensor for it")
        for name in names
        if name not in paired_names and name not in reference.inputs and reference.sizes[name]
    ]
    spare = {name: each for name, each in contents.tensors.items() if id(each) not in used}
    gaps = []
    if spare:
        in_scope = is_same_kind and any(each.role != "input" for each in spare.values())
        gaps.append(Gap(f"{reference.path} has no partner for {listed(spare)}", in_scope))
    is_whole = is_same_kind or contents.kind == "folder"
    return CheckedCall(outputs=tuple(missing) if is_whole else (), gaps=tuple(gaps))


def _tensor_meant(
    reference: Reference, partner: str, tensors: dict[str, StoredTensor], path: Path
) -> StoredTensor:
    """Return the tensor of a file that `NAME=FILE` means, or raise `InputError`.

    It is the only tensor, the only one of that name, the only output, or the only output of the
    right size.
    """
    size = reference.expected(partner, None).descriptor.nbytes if len(tensors) > 1 else 0
    named = [tensor for name, tensor in tensors.items() if name_key(name) in _name_keys(partner)]
    outputs = [tensor for tensor in tensors.values() if tensor.role == "output"]
    of_right_size = [tensor for tensor in outputs if tensor.size == size]
    for candidates in (list(tensors.values()), named, outputs, of_right_size):
        if len(candidates) == 1:
            return candidates[0]
    raise InputError(f"{path} holds {listed(tensors)}; pick one with {partner}={path}:NAME")


def _name_keys(name: str) -> list[str]:
    """Return the keys under which a name may find a partner, the most exact first.

    They are the whole name, the name without its folder, and the `output.0` in the name of a file
    that msaccucmp converted.
    """
    return list(map(name_key, (name, name.rpartition("/")[2], *_ARGUMENT.findall(name))))


def _pair_by_name(
    reference: Reference, tensors: dict[str, StoredTensor]
) -> Iterator[tuple[str, StoredTensor]]:
    """Yield each stored tensor whose name means an expected one. Raises if it may mean several."""
    names: dict[str, list[str]] = defaultdict(list)
    for name in reference.sizes:
        names[name_key(name)].append(name)
    for name, stored in tensors.items():
        alike = next((names[key] for key in _name_keys(name) if key in names), [])
        if name in reference.sizes:
            yield name, stored
        elif len(alike) == 1:
            yield alike[0], stored
        elif alike:
            raise InputError(f"{stored.label} could be any of {listed(alike)}: use NAME=FILE")


def _partner_by_size(reference: Reference, stored: StoredTensor) -> str:
    """Return the name of the only expected tensor of about a file's size, or raise `InputError`."""
    sizes, size = reference.sizes, stored.size
    if not sizes:
        raise InputError(f"{reference.path} holds no outputs: none of its calls ran")
    if len(stored.shape or ()) > 1 and len(sizes) > 1 and reference.history:
        tensors = (reference.expected(name, None) for name in sizes)
        alike = [t.name for t in tensors if stored.element_shape == t.descriptor.shape]
        sizes = {name: sizes[name] for name in alike} or sizes
    exact = [name for name, own in sizes.items() if own == size]
    similar = [name for name, own in sizes.items() if max(own, size) <= 2.5 * min(own, size)]
    near = exact or similar or list(sizes)
    if len(near) == 1:
        return near[0]
    raise InputError(
        f"{stored.label} could be any of {listed(near)}; say which with NAME={stored.path}"
    )
