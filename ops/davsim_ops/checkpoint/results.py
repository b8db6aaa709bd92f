"""What `checkpoint` finds. The field names are the JSON keys."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from davsim import DType, ExitStatus, Finding, Judged, Shape

from .output.manifest import ManifestWeight
from .output.store import Prepared
from .pieces import Calls
from .stored.families import FLOAT
from .stored.weights import LeftOut


class WeightResult(Judged, frozen=True, kw_only=True):
    """The verdict on one stored weight of a checkpoint."""

    name: str
    family: str
    shape: Shape
    """[K, N], or [E, K, N] for a stack of experts."""
    split: str
    ranks: int
    shard: Shape | None
    """The weight of the first rank's call. None where the ranks do not divide it."""
    flow: str | None
    layout: str
    scale_dtype: DType
    violations: tuple[Finding, ...]
    """They hold for every rank."""
    warnings: tuple[Finding, ...]
    error: str | None = None
    """Why the weight could not be judged or read."""
    sha256: Mapping[str, str] | None = None
    """Of each output's storage. From here on, only for a weight that was preprocessed."""
    fp8_overflow: int | None = None
    flushed: int | None = None
    file: str | None = None
    relative_error: float | None = None
    """Of the weight that the matmul multiplies by, in the Frobenius norm, where it is rounded."""
    relative_error_fp4: float | None = None
    """The same before the matmul's FP8, for a float weight."""
    served_as: str | None = None
    """With `--as`: the manifest's weight that it is part of. The digests are of that weight."""

    @classmethod
    def of(cls, calls: Calls, made: ManifestWeight | None = None) -> "WeightResult":
        """The result for the first stored weight of some calls, with what was made of them."""
        weight, shapes, verdict = calls.grid[0][0], calls.sharded.shapes, calls.verdict
        checked = cls(
            name=weight.name,
            family=weight.family,
            shape=weight.shape,
            split=calls.split,
            ranks=calls.ranks,
            shard=shapes[0].extents if shapes else None,
            flow=verdict.flow,
            layout=calls.route.layout,
            scale_dtype=calls.route.scale_dtype,
            violations=verdict.violations,
            warnings=verdict.warnings,
            error=verdict.error,
            served_as=calls.name if calls.route.served else None,
        )
        if made is None:
            return checked
        return replace(
            checked,
            violations=made.violations,
            error=made.error or verdict.error,
            sha256=made.sha256 or None,
            fp8_overflow=made.fp8_overflow,
            flushed=made.flushed,
            file=made.file,
        )

    @property
    def exit_status(self) -> ExitStatus:
        """1 for a violation or a hazard, 2 for an error, and otherwise 0."""
        if self.violations or any(warning.hazard for warning in self.warnings):
            return ExitStatus.FINDING
        return ExitStatus.UNJUDGED if self.error else ExitStatus.FINE


def results_of(calls: Calls, prepared: Prepared | None = None) -> list[WeightResult]:
    """The result for each stored weight of some calls."""
    shared, results = WeightResult.of(calls, prepared.weight if prepared else None), []
    for weight in calls.weights:
        result = replace(shared, name=weight.name, family=weight.family, shape=weight.shape)
        losses = prepared.losses.get(weight.name) if prepared else None
        if losses:
            result = replace(result, relative_error=losses.relative(losses.after_fp8))
        if losses and weight.family == FLOAT:
            result = replace(result, relative_error_fp4=losses.relative(losses.after_fp4))
        results.append(result)
    return results


class CheckpointResult(Judged, frozen=True, kw_only=True):
    """The verdict on a whole checkpoint, weight by weight."""

    path: Path
    tp: int
    weights: tuple[WeightResult, ...]
    left_out: tuple[LeftOut, ...]
    damaged: Mapping[str, str]
    """What is wrong with each file that could not be read, by its name."""
    warnings: tuple[str, ...]
    manifest: Path | None = None
    resumed: int = 0
    """The weights that an earlier run had finished."""
    advice: str | None = None
    """For a model that fails over these ranks: the flags with which it was seen to pass."""

    @property
    def exit_status(self) -> ExitStatus:
        """1 if a weight fails. Otherwise 2 if a file or a weight was not judged, or none was."""
        statuses = [weight.exit_status for weight in self.weights]
        if self.damaged or any(each.scheme for each in self.left_out):
            statuses.append(ExitStatus.UNJUDGED)
        return ExitStatus.of_all(statuses)
