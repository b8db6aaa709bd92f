"""Ranks the rules that an error sentence may mean. CANN's wording changes, so it is a guess."""

import re
from collections import Counter
from functools import lru_cache
from math import log

import msgspec

from davsim.runtime import Op

_WORD = re.compile(r"[A-Z]{2,}[\dA-Z]*(?![a-z])|[A-Za-z][a-z]*\d*|\d+")
_OUR_WORDS = (
    (r"\b(shape )?dim(ension)?s?( ?num)? of|shape dim|dim ?num|\b\dD\b", "rank"),
    (r"data ?type|\bdtypes\b", "dtype"),
    (r"nullptr", "null"),
    (r"align\w*|multiple|divisible", "align"),
    (r"transpos\w*?(?=x\d|\b)", "transposition "),
    (r"aclnn\w+|Optional", " "),
)
_FILLER = frozenset("a an and are be for has have in is it must not of or the to when with".split())  # noqa: SIM905
_IN_THE_ID = 2
"""A word of a rule's id counts so many times more than a word of its text."""


class PossibleRule(msgspec.Struct, frozen=True):
    """A rule that a refusal without arguments may have broken."""

    rule: str
    requires: str
    resembles: bool
    """Whether its words are among the closest to the log's sentence."""


def _words(text: str) -> set[str]:
    """Split a text into lower-case words, with CANN's terms changed into those of the rules."""
    for pattern, ours in _OUR_WORDS:
        text = re.sub(pattern, f" {ours} ", text, flags=re.IGNORECASE)
    joined = re.findall(r"\w+", text)  # `x2Scale` is also `x2scale`, as in an id.
    return {word.lower() for word in (*_WORD.findall(text), *joined)} - _FILLER


@lru_cache(maxsize=256)
def possible_rules(op: Op, status: int | None, sentence: str) -> tuple[PossibleRule, ...]:
    """Return the op's rules that give this status, those most like the sentence first."""
    texts: dict[str, dict[str, None]] = {}
    for rule in op.rules():
        if status in (None, rule.status):
            texts.setdefault(rule.id, {})[rule.requires] = None
    requires = {id: "; or ".join(each) for id, each in texts.items()}
    words = {id: _words(f"{id} {text}") for id, text in requires.items()}
    uses = Counter(word for each in words.values() for word in each)
    said = _words(sentence)

    def score(id: str) -> float:
        """Add up the words that a rule shares with the sentence. Rare words count most.

        The words of its id count more, the more of them the sentence has.
        """
        in_id = _words(id)
        share = len(in_id & said) / max(1, len(in_id))
        total = 0.0
        for word in words[id] & said:
            rarity = log(1 + len(words) / uses[word])
            weight = 1 + _IN_THE_ID * share if word in in_id else 1
            total += rarity * weight
        return total

    scores = {id: round(score(id), 6) for id in requires}
    best = max(scores.values(), default=0)
    return tuple(
        PossibleRule(id, requires[id], resembles=scores[id] > best / 2)
        for id in sorted(scores, key=lambda id: -scores[id])
    )
