"""What `checkpoint` finds. The field names are the JSON keys."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from davsim import DType, ExitStatus, Finding, Judged, Shape

from .calls import Calls
from .families import LeftOut
from .manifest import ManifestWeight


class WeightResult(Judged, frozen=True, kw_only=True):
    """The verdict on one stored weight of a checkpoint."""

    name: str
    family: str
    shape: Shape
    """[K, N], or [E, K, N] for a stack of experts."""
    split: str
    ranks: int
    shard: Shape | None
    """The weight of each call. None where the ranks do not divide it."""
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

    @classmethod
    def of(cls, calls: Calls, made: ManifestWeight | None = None) -> "WeightResult":
        weight, shape = calls.weight, calls.shape
        checked = cls(
            name=weight.name,
            family=weight.family,
            shape=weight.shape,
            split=calls.split,
            ranks=calls.ranks,
            shard=calls.shard,
            flow=calls.flow,
            layout=shape.layout,
            scale_dtype=shape.scale_dtype,
            violations=calls.violations,
            warnings=calls.warnings,
            error=calls.error,
        )
        if made is None:
            return checked
        return replace(
            checked,
            violations=made.violations,
            error=made.error or calls.error,
            sha256=made.sha256 or None,
            fp8_overflow=made.fp8_overflow,
            flushed=made.flushed,
            file=made.file,
        )

    @property
    def exit_status(self) -> ExitStatus:
        if self.violations or any(warning.hazard for warning in self.warnings):
            return ExitStatus.FINDING
        return ExitStatus.UNJUDGED if self.error else ExitStatus.FINE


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

    @property
    def exit_status(self) -> ExitStatus:
        statuses = [weight.exit_status for weight in self.weights]
        return ExitStatus.of_all(statuses + [ExitStatus.UNJUDGED] * bool(self.damaged))
