"""A run as a list of calls, in the terms that `verify` and `compare` share."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Literal, NamedTuple

from davsim.compare import TensorComparison
from davsim.jobs import ExitStatus
from davsim.model import listed

from .text import Lines, plural, printable, wrap

State = Literal["wrong", "downstream", "unjudged", "suspect", "close", "right"]
"""How a call came out, the worst first. A `suspect` one is right, and has an unproven link."""

MOST_LISTED = 10
_MOST_CAUSES = 200
_OPS_IN_HEADLINE, _OPS_BELOW = 6, 200


class Headline(NamedTuple):
    """The first line of a report. It is never wrapped, so `head -1` gives all of it."""

    word: str
    status: ExitStatus
    cause: str
    """What is wrong, or was not judged. Empty for a pass."""
    counts: str

    def __str__(self) -> str:
        return printable(f"{self.word}: {'; '.join(filter(None, (self.cause, self.counts)))}")


class ShownCall(NamedTuple):
    """One call of a run."""

    place: int
    """In the result's `calls`."""
    op: str
    name: str
    device: str
    """The folder of its files."""
    time: int
    state: State
    cause: str = ""
    number: int | None = None
    """In a dump, as `cut` takes it. The number in a file's name counts other ops too."""

    @property
    def title(self) -> str:
        """The call's short name, and its device if the folder is named after one."""
        folder = PurePath(self.device).name
        if folder.isdecimal() and len(folder) <= 3:
            return f"{self.name} on device {folder}"
        return self.name

    @property
    def numbered_title(self) -> str:
        """The title, after the call's number where it has one."""
        return self.title if self.number is None else f"call {self.number} ({self.title})"


def path_line(what: str, path: str) -> Lines:
    """The first line on a call, which is never wrapped."""
    yield printable(f"  {what} in {path}")


def in_time(calls: Iterable[ShownCall], state: State) -> list[ShownCall]:
    """The calls that came out in one way, the earliest first."""
    return sorted((call for call in calls if call.state == state), key=lambda call: call.time)


def by_cause(calls: Iterable[ShownCall]) -> list[list[ShownCall]]:
    """Group the calls of one op that have one cause, as a weight's calls at each token do."""
    groups: dict[tuple[str, str], list[ShownCall]] = defaultdict(list)
    for call in calls:
        groups[call.op, call.cause].append(call)
    return list(groups.values())


def likewise(group: Sequence[ShownCall]) -> str:
    """Name the calls that share the cause of a group's first. Empty if there are none."""
    if len(group) == 1:
        return ""
    titles = listed(call.numbered_title for call in group[1:])
    return f"likewise {plural(len(group) - 1, 'more call')}: {titles}"


def brief_lines(label: str, groups: Sequence[Sequence[ShownCall]]) -> Lines:
    """One line for each cause that has no room for its details."""
    for first, *others in groups[:_MOST_CAUSES]:
        also = f" and {len(others):,} more" if others else ""
        yield from wrap(f"{label}: {first.numbered_title}{also}: {first.cause}", 2)
    rest = sum(map(len, groups[_MOST_CAUSES:]))
    if rest:
        yield f"  {label}: {rest:,} more, which --all lists"


def distinct(texts: Iterable[str], every: bool = False, most: int = MOST_LISTED) -> list[str]:
    """Each text once. Unless `every` one is wanted, a count stands for all but the first few."""
    kept = list(dict.fromkeys(texts))
    if every or len(kept) <= most:
        return kept
    return [*kept[:most], f"{len(kept) - most:,} more, which --all lists"]


def with_faults(tensor: TensorComparison) -> str:
    """A tensor's name and the faults in it, such as `outWeight (blocks-swapped)`."""
    if tensor.faults:
        return f"{tensor.name} ({', '.join(tensor.faults)})"
    return tensor.name


def not_modelled(counts: Mapping[str, int]) -> list[str]:
    """The part of a headline that names the ops which are not modelled, the commonest first."""
    if not counts:
        return []
    named = _by_count(counts)
    text = f"not modelled: {', '.join(named[:_OPS_IN_HEADLINE])}"
    if len(named) > _OPS_IN_HEADLINE:
        text += f" and {plural(len(named) - _OPS_IN_HEADLINE, 'more op')}"
    return [text]


def also_not_modelled(counts: Mapping[str, int]) -> list[tuple[str, str]]:
    """The remark with the ops for which a headline has no room."""
    rest = _by_count(counts)[_OPS_IN_HEADLINE:]
    return [("also not modelled", listed(rest, _OPS_BELOW))] if rest else []


def _by_count(counts: Mapping[str, int]) -> list[str]:
    commonest_first = sorted(counts.items(), key=lambda each: -each[1])
    return [f"{op} ({count:,})" for op, count in commonest_first]


def dump_paths(roots: Iterable[str] = ()) -> re.Pattern[str]:
    """Matches the path of a call or a file in a device's folder. Only `roots` may have spaces."""
    known = "".join(f"{re.escape(str(PurePath(root)))}|" for root in roots)
    return re.compile(rf"(?<![^\s(])(?:{known})\S*/(?P<device>\d{{1,3}})/(?P<name>[^\s/:,;)]+)")


def without_paths(text: str, roots: Iterable[str] = ()) -> str:
    """The text, with each dumped call under its short name and its device."""
    return dump_paths(roots).sub(r"\g<name> on device \g<device>", text)
