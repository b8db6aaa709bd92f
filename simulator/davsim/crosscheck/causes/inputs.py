"""Tells an input that has a fault of its own from one that an earlier call made differ."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from davsim.compare import MOST_PICTURES, Diagnosis, Expected, TensorComparison
from davsim.compare.diagnosis.kinds import registry
from davsim.compare.diagnosis.kinds.values import scale_cast_by_value
from davsim.compare.diagnosis.leftovers import CAUSELESS
from davsim.compare.diagnosis.subject import Subject
from davsim.compare.diagnosis.undo import undone
from davsim.compare.pair import Pair
from davsim.model import Bytes, DavsimError, Descriptor
from davsim.runtime import Op
from davsim.trace import digest

from ..expected import ExpectedCall
from ..names import op_named

_NO_FAULT = "no known fault makes these bytes of the expected ones: it is other data"
_NO_BYTES = "only a digest of the expected bytes is known, and undoing no known fault gives it"
ADVICE = {
    "another-tensor": "Check the index of the layer, the expert or the rank by which it is picked.",
    "input-constant": "Check that it was loaded before the call, and that no cast flattened it.",
}
"""The kinds that only an input can have."""


class Fed(NamedTuple):
    """What a call was given in place of one expected input."""

    data: Bytes | None
    """None unless the whole storage is there."""
    sha256: str | None
    diagnose: Callable[[Expected, bool], TensorComparison]
    """Compares it with an expected side and names the fault. The flag asks for a picture."""


class Ran(NamedTuple):
    """Which expected call this is, and where and when it ran."""

    number: int
    device: Hashable
    time: int


class _Computed(NamedTuple):
    """A computed output, such as a matmul's, that is not the expected one bit for bit."""

    ran: Ran
    step: int | None


class Causes:
    """Follows the differences of a run. Give it each call's inputs and then its outputs."""

    def __init__(self, calls: Sequence[ExpectedCall], pictures: bool) -> None:
        self._calls = calls
        self._pictures_left = MOST_PICTURES if pictures else 0
        self._agreed: set[tuple[Hashable, str]] = set()
        self._miswritten: dict[tuple[str | None, str | None], int] = {}
        """The call that wrote the second digest in place of the first."""
        self._first_computed: _Computed | None = None
        self._diagnosed: dict[Hashable, TensorComparison] = {}

    @cached_property
    def _names(self) -> dict[str | None, str]:
        """By digest, the first expected tensor with those bytes."""
        names: dict[str | None, str] = {}
        for call in self._calls:
            for tensor in (*call.inputs.values(), *call.outputs.values()):
                names.setdefault(_digest_of(tensor), tensor.name)
        names.pop(None, None)
        return names

    def explain(
        self, ran: Ran, inputs: Iterable[TensorComparison], fed: Mapping[str, Fed]
    ) -> tuple[tuple[TensorComparison, ...], dict[str, int]]:
        """The inputs with their faults, and for each that follows from an earlier call, that call.

        `fed` has the inputs that differ, by the names of their results.
        """
        expected = {each.name: each for each in self._calls[ran.number].inputs.values()}
        results, follows = [], {}
        for result in inputs:
            if result.equal:
                self._agreed.add((ran.device, result.name))
            elif result.name in fed and result.name in expected:
                tensor, found = expected[result.name], fed[result.name]
                earlier = self._earlier_call(ran, tensor, found, result)
                if earlier is None:
                    result = self._with_fault(tensor, found, result)
                else:
                    follows[result.name] = earlier
            results.append(result)
        return tuple(results), follows

    def note_outputs(
        self, ran: Ran, outputs: Sequence[TensorComparison], written: Callable[[], Iterable[str]]
    ) -> None:
        """Remember a call's outputs that differ. `written` gives the digests of what it wrote."""
        self._agreed.update((ran.device, each.name) for each in outputs if each.equal)
        # A digest cannot judge a computed output, but one that it left open has other bytes.
        others = {each.name: each for each in outputs if not (each.equal or each.arbitrary)}
        if not others:
            return
        digests = list(written())
        for tensor in self._calls[ran.number].outputs.values():
            if tensor.name in others:
                wanted = _digest_of(tensor)
                for found in digests:
                    self._miswritten.setdefault((wanted, found), ran.number)
        first = self._first_computed
        op = op_named(self._calls[ran.number].op)
        only_moves_bytes = isinstance(op, Op) and op.exact
        if digests and not only_moves_bytes and (first is None or ran.time < first.ran.time):
            place = next(iter(others.values())).first
            self._first_computed = _Computed(ran, place.step if place else None)

    def _earlier_call(
        self, ran: Ran, tensor: Expected, fed: Fed, result: TensorComparison
    ) -> int | None:
        """The call from whose output the difference comes, if it has no cause of its own.

        Digests prove that for an output which is passed on as it is. Activations also go through
        ops that are not modelled, so they are taken to follow from the first computed difference.
        """
        wanted, first = _digest_of(tensor), self._first_computed
        if (wanted, fed.sha256) in self._miswritten:
            return self._miswritten[wanted, fed.sha256]
        if first is None or first.ran.time > ran.time or result.expected_size != result.actual_size:
            return None
        outputs = self._calls[ran.number].outputs.values()
        if any(_is_weight(each.descriptor) for each in (tensor, *outputs)):
            return None
        step = result.first.step if result.first else None
        was_there_before = step is not None and first.step is not None and step < first.step
        was_right_before = (ran.device, self._names.get(wanted)) in self._agreed
        if was_there_before or was_right_before or self._other_tensor(fed):
            return None
        if _proven(wanted, _undone(tensor, fed)) is not None:
            return None
        return first.ran.number

    def _other_tensor(self, fed: Fed) -> str | None:
        """The expected tensor whose bytes these are. Zeros are nobody's in particular."""
        if fed.data is not None and not fed.data.any():
            return None
        return self._names.get(fed.sha256)

    def _with_fault(self, tensor: Expected, fed: Fed, plain: TensorComparison) -> TensorComparison:
        """A model reads its weights at every token, and each is diagnosed only once."""
        key = (_digest_of(tensor), fed.sha256 or tensor.name, tensor.descriptor)
        if key not in self._diagnosed:
            self._diagnosed[key] = self._diagnosis(tensor, fed, plain)
            return self._diagnosed[key]
        known = self._diagnosed[key]
        return known.replace(name=plain.name, first=plain.first or known.first, picture=None)

    def _diagnosis(self, tensor: Expected, fed: Fed, plain: TensorComparison) -> TensorComparison:
        if tensor.load is None:
            right = _proven(tensor.sha256, chain(_derived(tensor), _undone(tensor, fed)))
            tensor = tensor if right is None else replace(tensor, load=right.view)
        result = plain
        if tensor.load is not None:
            # `_names` stands in for `others`, whose search would grow with the length of the run.
            full = fed.diagnose(replace(tensor, others=(), prior=None), self._pictures_left > 0)
            if (full.verdict, full.actual_size) == (plain.verdict, plain.actual_size):
                result = full
                self._pictures_left -= full.picture is not None
        other = self._other_tensor(fed)
        if other and other != self._names.get(_digest_of(tensor)):
            findings = [_another_tensor(other)]
        elif result.faults == ("output-unwritten",):
            findings = list(_of_a_constant(tensor, fed))
        else:
            findings = _of_an_input(result.findings)
        if findings:
            faults = tuple(each.id for each in findings)
            return result.replace(faults=faults, findings=_without_ties(findings))
        note = _NO_FAULT if result is not plain else _NO_BYTES
        return result.replace(faults=plain.faults, findings=(), notes=(*result.notes, note))


def _another_tensor(name: str) -> Diagnosis:
    return Diagnosis(
        id="another-tensor",
        observation=f"The bytes are those of {name}.",
        advice=ADVICE["another-tensor"],
        details={"tensor": name},
    )


def _of_a_constant(tensor: Expected, fed: Fed) -> Iterator[Diagnosis]:
    """A cast flattens most E8M0 scales, so it is named too if it gives these very bytes."""
    if tensor.load is not None and fed.data is not None:
        for guess in scale_cast_by_value(Subject.of(Pair(tensor, tensor.load(), fed.data))):
            if np.array_equal(guess.predicted.build(), fed.data):
                id = "scale-cast-by-value"
                yield Diagnosis(id=id, observation=guess.observation, advice=registry.ADVICE[id])
    id = "input-constant"
    yield Diagnosis(id=id, observation="All of its bytes are the same.", advice=ADVICE[id])


def _of_an_input(findings: Sequence[Diagnosis]) -> list[Diagnosis]:
    """Other data can fit a part of some fault by chance, so only a whole explanation is kept."""
    is_weak = any(each.weak and each.id not in CAUSELESS for each in findings)
    if is_weak or any(each.id == "unexplained" for each in findings):
        return []
    # Among ties, what a loader does to a scale is likelier than what a kernel would.
    return sorted(findings, key=lambda each: not each.id.startswith("scale-"))


def _without_ties(findings: Sequence[Diagnosis]) -> tuple[Diagnosis, ...]:
    """The first of the kinds that predict the same bytes. It names the others."""
    kept: list[Diagnosis] = []
    for finding in findings:
        if not any(finding.id in each.ties for each in kept):
            kept.append(finding)
    return tuple(kept)


def _is_weight(tensor: Descriptor) -> bool:
    return tensor.dtype.bits == 4 or tensor.format.private


def _digest_of(tensor: Expected) -> str | None:
    if tensor.sha256 is None and tensor.load is not None:
        with suppress(DavsimError):
            return digest(tensor.load())
    return tensor.sha256


def _derived(tensor: Expected) -> Iterable[Bytes]:
    return [tensor.derive()] if tensor.derive else []


def _undone(tensor: Expected, fed: Fed) -> Iterable[Bytes]:
    return [] if fed.data is None else undone(tensor.name, tensor.descriptor, fed.data)


def _proven(sha256: str | None, candidates: Iterable[Bytes]) -> Bytes | None:
    return next((each for each in candidates if digest(each) == sha256), None)
