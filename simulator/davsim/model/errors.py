"""Every error that davsim raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice


class DavsimError(Exception):
    """The base of every error that davsim raises."""


class InputError(DavsimError, ValueError):
    """A file or an argument cannot be used."""


class NotModelled(DavsimError):
    """The device does something here that davsim does not know."""


class Fault(DavsimError):
    """A call has no defined result: it leaves its storage, uses freed memory or races."""


class Refused(DavsimError):
    """An op refused a call, with the status that upstream returns."""

    def __init__(self, status: int, rule: str, message: str) -> None:
        super().__init__(status, rule, message)
        self.status, self.rule, self.message = status, rule, message

    def __str__(self) -> str:
        return f"status {self.status}, rule {self.rule}: {self.message}"


class QuirkWarning(UserWarning):
    """A call meets an upstream defect: it succeeds, with bytes that nobody wants."""


def listed(items: Iterable[object], most: int = 6) -> str:
    """List the first few items for a message, with `...` if there are more."""
    shown = [str(item) for item in islice(items, most + 1)]
    return ", ".join(shown if len(shown) <= most else [*shown[:most], "..."])


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not in a table, with the likeliest one that is."""
    by_key = {candidate.casefold(): candidate for candidate in known}
    text = str(name)[:200]
    close = get_close_matches(text.casefold(), by_key, n=1)
    if close:
        advice = f"did you mean {by_key[close[0]]!r}?"
    else:
        advice = f"known: {listed(by_key.values(), 40) or 'none'}"
    return InputError(f"unknown {kind} {text!r}; {advice}")


def spelling_hint(name: str, known: Iterable[str]) -> str:
    """Return `; did you mean ...?` if one slip of the hand turns a known name into `name`.

    This is for ops and chips, where most names that merely look alike are real ones.
    """
    for candidate in known:
        if _one_slip_apart(name.casefold(), candidate.casefold()):
            return f"; did you mean {candidate!r}?"
    return ""


def _one_slip_apart(one: str, other: str) -> bool:
    """Whether one letter is wrong, missing or extra, or two neighbours are exchanged."""
    while one and one[:1] == other[:1]:
        one, other = one[1:], other[1:]
    while one and one[-1:] == other[-1:]:
        one, other = one[:-1], other[:-1]
    return max(len(one), len(other)) == 1 or (len(one) == 2 and one == other[::-1])
