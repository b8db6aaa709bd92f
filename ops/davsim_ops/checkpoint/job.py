"""Checks every weight of a checkpoint and, on request, prepares them all."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from davsim import InputError, Soc, atomic_file, spread, thread_count
from davsim_ops.npu_format_cast import NPU_FORMAT_CAST
from davsim_ops.weight_quant_preprocess import WEIGHT_QUANT_PREPROCESS

from .advice import advised
from .output.convert import Converter
from .output.manifest import FORMAT, VERSION, End, Header, encoded
from .output.store import open_store
from .pieces import Calls
from .plan import Planner
from .results import CheckpointResult, WeightResult, results_of
from .settings import Settings
from .stored.families import FLOAT
from .stored.headers import Headers, changed_files, read_headers
from .stored.weights import LeftOut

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
    planner = Planner(headers, settings)
    every, left_out = planner.plan()
    damaged = headers.damaged | headers.damaged_json
    is_whole = not damaged and not any(each.scheme for each in left_out)
    every, advice = advised(every, planner, is_whole)
    result = CheckpointResult(
        path=Path(path),
        tp=settings.tp,
        weights=tuple(weight for calls in every for weight in results_of(calls)),
        left_out=tuple(left_out),
        damaged=damaged,
        warnings=(*headers.warnings, *_surprises(headers, settings, every, left_out)),
        advice=advice,
    )
    if output is None or not every:
        return result

    header = _header(settings)
    with open_store(Path(output), headers.states) as store:
        release = f"{version('davsim')} {header.revision}"
        converter = Converter(store, save_tensors, settings.fit_fp8, release)
        result = _prepare(result, every, headers, header, converter, executor, progress)
    return replace(result, manifest=Path(output) / store.manifest.name)


def _surprises(
    headers: Headers, settings: Settings, every: Sequence[Calls], left_out: Sequence[LeftOut]
) -> Iterator[str]:
    """Warn of flags that have no effect on this model, and of a scheme that no weight is in."""
    yield from settings.idle_globs(headers.tensors)
    forms = [calls.form for calls in every if calls.form]
    is_all = not (settings.only or settings.skip or any(each.scheme for each in left_out))
    if is_all and settings.ep and not any(form.parts[0].experts for form in forms):
        yield "--ep has no effect: no weight here is an expert"
    if settings.fit_fp8 and all(form.route.mx for form in forms):
        yield "--fit-fp8 has no effect: no weight here goes to T-CG"
    if settings.server and not every:
        yield f"{settings.server} quantises no float weight: --scale-dtype E8M0 does that first"
    families = {weight.family for calls in every for weight in calls.weights}
    if is_all and headers.schemes.method and families == {FLOAT}:
        yield f"config.json says {headers.schemes.name}, and the weights here are all float"


def _header(settings: Settings) -> Header:
    op = NPU_FORMAT_CAST if settings.server else WEIGHT_QUANT_PREPROCESS
    return Header(
        format=FORMAT,
        version=VERSION,
        op=op.name,
        revision=op.revision,
        soc=Soc.named(settings.soc).name,
        tp=settings.tp,
        ep=settings.ep,
        server=settings.server,
    )


def _prepare(
    checked: CheckpointResult,
    every: Sequence[Calls],
    headers: Headers,
    header: Header,
    converter: Converter,
    executor: Executor | None,
    progress: Progress | None,
) -> CheckpointResult:
    """Prepare the weights. The manifest is written as the results come, in the order of names."""
    store, sizes = converter.store, [calls.nbytes if calls.verdict.runs else 0 for calls in every]
    done: list[WeightResult] = []
    resumed, has_failures = 0, False
    threads = min(thread_count(), max(1, _BYTES_AT_ONCE // max(1, *sizes)))
    with (
        nullcontext(executor) if executor else ThreadPoolExecutor(threads) as pool,
        atomic_file(store.manifest) as file,
        closing(spread(pool, converter, every)) as results,
    ):
        file.write(encoded(header))
        shown = progress(results, sizes) if progress else results
        for (prepared, earlier), calls in zip(shown, every, strict=True):
            file.write(encoded(prepared.weight))
            done += results_of(calls, prepared)
            resumed += len(calls.weights) if earlier else 0
            has_failures |= prepared.weight.error is not None
        changed = changed_files(headers.states)
        file.write(encoded(End(weights=len(every), damaged=(*headers.damaged, *changed))))
        file.flush()  # A full disk must show while the earlier output is still whole.
        files = {weight.file for weight in done if weight.file}
        store.publish(files)
    warnings = checked.warnings
    if not (headers.damaged or changed or has_failures):
        store.tidy(files)
    elif store.has_earlier:
        warnings += ("the earlier manifest is gone: this run's, which is incomplete, replaced it",)
    damaged = {**checked.damaged, **changed}
    return replace(
        checked, weights=tuple(done), damaged=damaged, warnings=warnings, resumed=resumed
    )
