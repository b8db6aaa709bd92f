"""Checks every weight of a checkpoint and, on request, preprocesses them all."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from davsim import InputError, Soc, atomic_file, spread, thread_count
from davsim_ops.weight_quant_preprocess import WEIGHT_QUANT_PREPROCESS as OP

from .calls import Calls, calls_for
from .convert import Converter
from .families import find_weights
from .headers import read_headers
from .manifest import FORMAT, VERSION, End, Header, encoded
from .results import CheckpointResult, WeightResult
from .settings import Settings
from .store import Store

Progress = Callable[[Iterable[Any], Sequence[int]], Iterable[Any]]
"""Wraps the results as they come. It is told how many bytes each stands for."""

_BYTES_AT_ONCE = 512 << 20


def checkpoint(
    path: Path | str,
    output: Path | str | None = None,
    *,
    save_tensors: bool = False,
    executor: Executor | None = None,
    progress: Progress | None = None,
    **choices: Any,
) -> CheckpointResult:
    """Hold each weight of a safetensors file or folder against the contracts, from the headers.

    With `output`, also preprocess the weights and write a manifest there; a run that was cut off
    goes on where it stopped. `choices` are the fields of `Settings`, such as `tp=4`.
    Without an `executor`, threads take small weights side by side, and large ones one at a time.
    """
    settings = Settings(**choices)
    if save_tensors and output is None:
        raise InputError("--save-tensors needs -o DIR")
    # The workers of a cluster have another working directory.
    headers = read_headers(Path(path) if output is None else Path(path).absolute())
    weights, left_out = find_weights(headers, settings)
    every = [calls_for(weight, settings) for weight in weights]
    result = CheckpointResult(
        path=Path(path),
        tp=settings.tp,
        weights=tuple(map(WeightResult.of, every)),
        left_out=tuple(left_out),
        damaged=headers.damaged,
        warnings=(*headers.warnings, *settings.idle_globs(headers.tensors)),
    )
    if output is None or not every:
        return result
    store = Store.begin(Path(output), {tensor.path for tensor in headers.tensors.values()})
    converter = Converter(store, save_tensors, version("davsim"))
    done, resumed = _preprocess(every, converter, settings, result.damaged, executor, progress)
    complete = not (result.damaged or any(weight.error for weight in done))
    store.end((weight.file for weight in done if weight.file), complete)
    manifest = Path(output) / store.manifest.name
    return replace(result, weights=tuple(done), manifest=manifest, resumed=resumed)


def _preprocess(
    every: Sequence[Calls],
    converter: Converter,
    settings: Settings,
    damaged: Iterable[str],
    executor: Executor | None,
    progress: Progress | None,
) -> tuple[list[WeightResult], int]:
    """The manifest is written as the results come, in the order of the names."""
    soc = Soc.named(settings.soc).name
    header = Header(
        format=FORMAT, version=VERSION, op=OP.name, revision=OP.revision, soc=soc, tp=settings.tp
    )
    sizes = [sum(tensor.size for tensor in calls.weight.tensors) * calls.runs for calls in every]
    done, resumed = [], 0
    threads = min(thread_count(), max(1, _BYTES_AT_ONCE // max(1, *sizes)))
    with (
        nullcontext(executor) if executor else ThreadPoolExecutor(threads) as pool,
        atomic_file(converter.store.manifest) as file,
        closing(spread(pool, converter, every)) as results,
    ):
        file.write(encoded(header))
        shown = progress(results, sizes) if progress else results
        for (entry, earlier), calls in zip(shown, every, strict=True):
            file.write(encoded(entry))
            done.append(WeightResult.of(calls, entry))
            resumed += earlier
        file.write(encoded(End(weights=len(done), damaged=tuple(damaged))))
    return done, resumed
