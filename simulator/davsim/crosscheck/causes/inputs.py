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


class ActualInput(NamedTuple):
    """The input that a call was really given, where it differs from the expected one."""

    data: Bytes | None
    """None unless the whole storage is there."""
    sha256: str | None
    diagnose: Callable[[Expected, bool], TensorComparison]
    """Compares it with an expected side and names the fault. The flag asks for a picture."""


class CallPlace(NamedTuple):
    """Identifies one run of a call: the expected call's index, the device and the time."""

    number: int
    device: Hashable
    time: int


class _ComputedOutput(NamedTuple):
    """A computed output, such as a matmul's, that is not the expected one bit for bit."""

    place: CallPlace
    step: int | None


class Causes:
    """Finds the cause of each input that differs: a known fault, or an earlier call.

    For each call in turn, call `explain` with its inputs, and then `note_outputs`.
    """

    def __init__(self, calls: Sequence[ExpectedCall], pictures: bool) -> None:
        self._calls = calls
        self._pictures_left = MOST_PICTURES if pictures else 0
        self._agreed: set[tuple[Hashable, str]] = set()
        self._miswritten: dict[tuple[str | None, str | None], int] = {}
        """By expected and actual digest: the call that wrote the wrong bytes."""
        self._first_computed: _ComputedOutput | None = None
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
        self,
        place: CallPlace,
        inputs: Iterable[TensorComparison],
        actual_inputs: Mapping[str, ActualInput],
    ) -> tuple[tuple[TensorComparison, ...], dict[str, int]]:
        """Find the cause of each of a call's inputs that differs.

        `actual_inputs` has those inputs, by the names of their results. Returns the results with
        their faults, and by name the earlier call of each input that only follows from one.
        """
        expected = {each.name: each for each in self._calls[place.number].inputs.values()}
        results, follows = [], {}
        for result in inputs:
            if result.equal:
                self._agreed.add((place.device, result.name))
            elif result.name in actual_inputs and result.name in expected:
                tensor, actual = expected[result.name], actual_inputs[result.name]
                earlier = self._earlier_call(place, tensor, actual, result)
                if earlier is None:
                    result = self._with_fault(tensor, actual, result)
                else:
                    follows[result.name] = earlier
            results.append(result)
        return tuple(results), follows

    def note_outputs(
        self,
        place: CallPlace,
        outputs: Sequence[TensorComparison],
        written: Callable[[], Iterable[str]],
    ) -> None:
        """Remember a call's outputs that differ. `written` gives the digests of what it wrote."""
        self._agreed.update((place.device, each.name) for each in outputs if each.equal)
        # A digest cannot judge a computed output, but one that it left open has other bytes.
        differing = {each.name: each for each in outputs if not (each.equal or each.arbitrary)}
        if not differing:
            return
        digests = list(written())
        for tensor in self._calls[place.number].outputs.values():
            if tensor.name in differing:
                wanted = _digest_of(tensor)
                for found in digests:
                    self._miswritten.setdefault((wanted, found), place.number)
        first = self._first_computed
        op = op_named(self._calls[place.number].op)
        only_moves_bytes = isinstance(op, Op) and op.exact
        if digests and not only_moves_bytes and (first is None or place.time < first.place.time):
            difference = next(iter(differing.values())).first
            self._first_computed = _ComputedOutput(place, difference.step if difference else None)

    def _earlier_call(
        self, place: CallPlace, tensor: Expected, actual: ActualInput, result: TensorComparison
    ) -> int | None:
        """Return the earlier call whose output made this input differ, or None if there is none.

        Digests prove that for an output which is passed on as it is. Activations also go through
        ops that are not modelled, so they are taken to follow from the first computed difference.
        """
        wanted, first = _digest_of(tensor), self._first_computed
        if (wanted, actual.sha256) in self._miswritten:
            return self._miswritten[wanted, actual.sha256]
        if (
            first is None
            or first.place.time > place.time
            or result.expected_size != result.actual_size
        ):
            return None
        outputs = self._calls[place.number].outputs.values()
        if any(_is_weight(each.descriptor) for each in (tensor, *outputs)):
            return None
        step = result.first.step if result.first else None
        was_there_before = step is not None and first.step is not None and step < first.step
        was_right_before = (place.device, self._names.get(wanted)) in self._agreed
        if was_there_before or was_right_before or self._other_tensor(actual):
            return None
        if _with_digest(wanted, _with_faults_undone(tensor, actual)) is not None:
            return None
        return first.place.number

    def _other_tensor(self, actual: ActualInput) -> str | None:
        """Return the name of the expected tensor that has these bytes. All zeros name none."""
        if actual.data is not None and not actual.data.any():
            return None
        return self._names.get(actual.sha256)

    def _with_fault(
        self, tensor: Expected, actual: ActualInput, plain: TensorComparison
    ) -> TensorComparison:
        """Return an input's result with its fault named.

        A model reads its weights at every token, so each diagnosis is kept and used again.
        """
        key = (_digest_of(tensor), actual.sha256 or tensor.name, tensor.descriptor)
        if key not in self._diagnosed:
            self._diagnosed[key] = self._diagnose(tensor, actual, plain)
            return self._diagnosed[key]
        known = self._diagnosed[key]
        return known.replace(name=plain.name, first=plain.first or known.first, picture=None)

    def _diagnose(
        self, tensor: Expected, actual: ActualInput, plain: TensorComparison
    ) -> TensorComparison:
        """Name the fault of an input, given the `plain` result that has no diagnosis.

        If only the digest of the expected bytes is known, they are first searched for: derived
        again, or made from the actual bytes by undoing a known fault.
        """
        if tensor.load is None:
            right = _with_digest(
                tensor.sha256, chain(_derived(tensor), _with_faults_undone(tensor, actual))
            )
            if right is not None:
                tensor = replace(tensor, load=right.view)
        result = plain
        if tensor.load is not None:
            # `_names` stands in for `others`, whose search would grow with the length of the run.
            full = actual.diagnose(replace(tensor, others=(), prior=None), self._pictures_left > 0)
            if (full.verdict, full.actual_size) == (plain.verdict, plain.actual_size):
                result = full
                self._pictures_left -= full.picture is not None
        other = self._other_tensor(actual)
        if other and other != self._names.get(_digest_of(tensor)):
            findings = [_another_tensor(other)]
        elif result.faults == ("output-unwritten",):
            findings = list(_constant_input_faults(tensor, actual))
        else:
            findings = _input_faults(result.findings)
        if findings:
            faults = tuple(each.id for each in findings)
            return result.replace(faults=faults, findings=_without_ties(findings))
        note = _NO_FAULT if result is not plain else _NO_BYTES
        return result.replace(faults=plain.faults, findings=(), notes=(*result.notes, note))


def _another_tensor(name: str) -> Diagnosis:
    """Make the diagnosis for an input that has the bytes of another expected tensor."""
    return Diagnosis(
        id="another-tensor",
        observation=f"The bytes are those of {name}.",
        advice=ADVICE["another-tensor"],
        details={"tensor": name},
    )


def _constant_input_faults(tensor: Expected, actual: ActualInput) -> Iterator[Diagnosis]:
    """Yield the diagnoses for an input whose bytes are all the same.

    A cast by value makes most E8M0 scales constant, so it is named too if it gives these bytes.
    """
    if tensor.load is not None and actual.data is not None:
        for guess in scale_cast_by_value(Subject.of(Pair(tensor, tensor.load(), actual.data))):
            if np.array_equal(guess.predicted.build(), actual.data):
                id = "scale-cast-by-value"
                yield Diagnosis(id=id, observation=guess.observation, advice=registry.ADVICE[id])
    id = "input-constant"
    yield Diagnosis(id=id, observation="All of its bytes are the same.", advice=ADVICE[id])


def _input_faults(findings: Sequence[Diagnosis]) -> list[Diagnosis]:
    """Return the findings if they explain the whole input, or else none.

    Unrelated data can fit a part of some fault by chance.
    """
    is_weak = any(each.weak and each.id not in CAUSELESS for each in findings)
    if is_weak or any(each.id == "unexplained" for each in findings):
        return []
    # Among ties, what a loader does to a scale is likelier than what a kernel would.
    return sorted(findings, key=lambda each: not each.id.startswith("scale-"))


def _without_ties(findings: Sequence[Diagnosis]) -> tuple[Diagnosis, ...]:
    """Keep only the first of the findings that predict the same bytes. It names the others."""
    kept: list[Diagnosis] = []
    for finding in findings:
        if not any(finding.id in each.ties for each in kept):
            kept.append(finding)
    return tuple(kept)


def _is_weight(tensor: Descriptor) -> bool:
    """Whether a tensor must be a weight: it has 4-bit values or a private format."""
    return tensor.dtype.bits == 4 or tensor.format.private


def _digest_of(tensor: Expected) -> str | None:
    """Return a tensor's SHA-256: the recorded one, or else that of its bytes if they load."""
    if tensor.sha256 is None and tensor.load is not None:
        with suppress(DavsimError):
            return digest(tensor.load())
    return tensor.sha256


def _derived(tensor: Expected) -> Iterable[Bytes]:
    """Return the expected bytes if the expected side can compute them again."""
    return [tensor.derive()] if tensor.derive else []


def _with_faults_undone(tensor: Expected, actual: ActualInput) -> Iterable[Bytes]:
    """Return the actual bytes once for each known fault, with that fault undone."""
    return [] if actual.data is None else undone(tensor.name, tensor.descriptor, actual.data)


def _with_digest(sha256: str | None, candidates: Iterable[Bytes]) -> Bytes | None:
    """Return the first candidate that has this SHA-256."""
    return next((each for each in candidates if digest(each) == sha256), None)
