"""The table that ends the verification of a kit: one row for each flow, fit to send to others."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.metadata import version

from davsim.jobs import VerifiedCall

from .text import Lines, table, wrap

_COLUMNS = ("equal", "close", "refused alike", "mismatch", "skipped")
_MOST_FAULTS = 3


def kit_lines(calls: Sequence[VerifiedCall]) -> Lines:
    """Count the cases of kits by flow. It names no path and shows no data. A dump gives nothing."""
    cases = [call for call in calls if call.id is not None]
    if not cases:
        return
    by_flow = defaultdict(list)
    for call in cases:
        by_flow[(call.group or "no case").removeprefix("aclnn")].append(call)
    rows = []
    for name, group in by_flow.items():
        counts = Counter(map(_column, group))
        rows.append([name, *(counts[column] for column in _COLUMNS)])
    yield from wrap(f"By flow, from davsim {version('davsim')} and {_where(cases)}:")
    yield from table(rows, ("flow", *_COLUMNS))
    for name, group in by_flow.items():
        wrong = [call for call in group if call.verdict == "mismatch"]
        if wrong:
            yield from wrap(f"{name}: {_faults(wrong)}; first in {wrong[0].id}", 2)


def _column(call: VerifiedCall) -> str:
    if call.verdict != "match":
        return call.verdict
    return "equal" if call.tensors else "refused alike"


def _where(calls: Sequence[VerifiedCall]) -> str:
    """Say what ran the cases."""
    places = []
    for call in calls:
        if call.synthetic:
            places.append("its own shim, which is no evidence about a card")
        elif call.soc:
            places.append("an SoC that it does not know" if call.soc_assumed else call.soc)
    return ", ".join(dict.fromkeys(places)) or "no results"


def _faults(calls: Sequence[VerifiedCall]) -> str:
    """Name the commonest fault kinds of some mismatches."""
    kinds = Counter[str]()
    for call in calls:
        wrong = [each for each in call.tensors if each.verdict == "different"]
        kinds.update(next(iter(each.faults), "unexplained") for each in wrong)
        if not wrong:
            kinds["another status"] += 1
    return ", ".join(kind for kind, _ in kinds.most_common(_MOST_FAULTS))
