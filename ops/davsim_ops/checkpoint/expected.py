"""Each call of a manifest, as `compare` expects it."""

from dataclasses import dataclass, replace
from functools import partial

from davsim import Bytes, Descriptor, Expected, ExpectedCall, file_within

from .calls import CAST_INPUT, CAST_OUTPUT
from .output.manifest import (
    OUT_SCALE,
    OUT_WEIGHT,
    SCALE,
    WEIGHT,
    Y_SCALE,
    Manifest,
    ManifestCall,
    ManifestPart,
    ManifestTensor,
    ManifestWeight,
)
from .output.saved import relaid, saved_bytes

_OUTPUT_OF = {WEIGHT: OUT_WEIGHT, SCALE: OUT_SCALE, CAST_INPUT: CAST_OUTPUT}


@dataclass(frozen=True, eq=False)
class Shard:
    """What one rank holds of one weight."""

    call: ExpectedCall
    """It has no tensors if the matmul reads the shard as it is stored."""
    beside: dict[str, Expected]
    """The matmul's other operands."""
    rank: int | None
    parts: tuple[ManifestPart, ...]

    @property
    def compared(self) -> list[Expected]:
        """The tensors to look for in a dump. No call that is compared has yScale."""
        operands = [each for name, each in self.beside.items() if name != Y_SCALE]
        return [*self.call.outputs.values(), *operands]


def shards_of_manifest(manifest: Manifest) -> list[Shard]:
    shards = []
    for weight in manifest.weights:
        is_saved = bool(weight.file and file_within(manifest.path.parent, weight.file))
        shards += [_shard(manifest, weight, call, is_saved) for call in weight.calls]
    return shards


def _shard(manifest: Manifest, weight: ManifestWeight, call: ManifestCall, is_saved: bool) -> Shard:
    """Saved bytes are used where there are any, so that a mismatch can be diagnosed."""

    def by_digest(name: str, tensor: ManifestTensor) -> Expected:
        label = f"{weight.name}/{call.key(name)}"
        return Expected(name=label, descriptor=tensor.descriptor, load=None, sha256=tensor.sha256)

    inputs = {name: by_digest(name, tensor) for name, tensor in call.inputs.items()}
    made = {name: by_digest(name, tensor) for name, tensor in call.made.items()}
    if is_saved:
        for name in made:
            made[name] = replace(
                made[name], load=partial(saved_bytes, manifest, weight, call, name)
            )
        for name, tensor in call.inputs.items():
            if _OUTPUT_OF.get(name) in made:
                derive = partial(_as_given, made[_OUTPUT_OF[name]], tensor.descriptor)
                inputs[name] = replace(inputs[name], derive=derive)
    expected = ExpectedCall(
        op=manifest.header.op,
        label=f"{weight.name}/{call.key('')}".rstrip("/"),
        inputs=inputs,
        outputs={name: made[name] for name in call.outputs},
        digests=frozenset(tensor.sha256 for tensor in call.inputs.values()),
        group=weight.name,
    )
    return Shard(expected, {name: made[name] for name in call.beside}, call.rank, call.parts)


def _as_given(output: Expected, given: Descriptor) -> Bytes:
    """An input's storage, from the output that has its elements in another layout."""
    assert output.load is not None
    return relaid(output.load(), output.descriptor, given)
