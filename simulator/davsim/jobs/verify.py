"""Did the device produce the right bytes? Verifies every modelled call under some paths."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import lru_cache, partial
from pathlib import Path

import msgspec

from davsim.compare import MOST_PICTURES
from davsim.crosscheck.kernels import names_kernel, plain_name
from davsim.files import (
    DumpedCall,
    KitFolder,
    Unreadable,
    calls_in,
    files_under,
    group_by_call,
    try_open,
)
from davsim.model import InputError, Soc, name_key, respell
from davsim.runtime import GIVEN_FIELDS, KernelOp, MissingPlugin, Op, find_op, op_names

from .executor import spread
from .exit_status import ExitStatus
from .verify_call import Settings, VerifiedCall, skipped, verify_call
from .verify_kit import verify_kit

_UNNAMED = "the dump names no kernel; add --op NAME, or put the kernel's .json beside it"


class Verification(msgspec.Struct, frozen=True, kw_only=True):
    calls: tuple[VerifiedCall, ...] = ()
    other_files: int = 0
    """Those of ops that are not modelled, and those that are no dumps. They do not count."""
    warnings: tuple[str, ...] = ()

    @property
    def exit_status(self) -> ExitStatus:
        return ExitStatus.of_all(call.exit_status for call in self.calls)


Task = Callable[[Settings], Verification]
"""A share of the work, which can be pickled and holds no tensor bytes."""


def _dump_tasks(*paths: Path) -> list[Task]:
    found = (each for path in paths for each in files_under(path))
    return [partial(_verify_files, group) for group in group_by_call(found)]


def _kit_tasks(path: Path) -> list[Task] | None:
    return [partial(_verify_kit, kit)] if (kit := KitFolder(path)).exists() else None


def _verify_kit(kit: KitFolder, settings: Settings) -> Verification:
    return Verification(calls=tuple(verify_kit(kit, settings)))


SOURCES: tuple[Callable[[Path], Sequence[Task] | None], ...] = (_kit_tasks, _dump_tasks)
"""The kinds of folder that hold calls. The first that does not answer None takes one."""


def verify(
    paths: Path | str | Iterable[Path | str],
    *,
    soc: Soc | str | None = None,
    op: str | None = None,
    given: Mapping[str, str] | None = None,
    traces: Path | str | None = None,
    pictures: bool = False,
    executor: Executor | None = None,
    progress: Callable[[Iterable[Verification], int], Iterable[Verification]] | None = None,
) -> Verification:
    """Run each call of a dump again from its own inputs, and compare its outputs.

    `op` names the kernel of dumps that do not. `given` supplies what a dump lacks, such as
    `{"src.strides": "1,64"}`. `traces` is a folder for a trace of each mismatch.
    """
    settings = Settings(
        soc=None if soc is None else Soc.named(soc),
        op=None if op is None else find_op(op).name,
        given=_checked(given or {}),
        traces=None if traces is None else Path(traces),
        pictures=pictures,
    )
    named = list(map(Path, [paths] if isinstance(paths, str | Path) else paths))
    if missing := [path for path in named if not path.exists()]:
        raise InputError(f"{missing[0]}: No such file or directory")
    # Files that are named one by one may belong to one call.
    tasks = _dump_tasks(*(path for path in named if not path.is_dir()))
    for folder in filter(Path.is_dir, named):
        tasks += next(found for source in SOURCES if (found := source(folder)) is not None)
    shares = spread(executor, partial(_perform, settings), tasks)
    done = list(_few_pictures(progress(shares, len(tasks)) if progress else shares))
    return Verification(
        calls=tuple(call for share in done for call in share.calls),
        other_files=sum(share.other_files for share in done),
        warnings=tuple(warning for share in done for warning in share.warnings),
    )


def _few_pictures(shares: Iterable[Verification]) -> Iterator[Verification]:
    """A page has room for only the first pictures, and each takes megabytes of memory."""
    kept = 0
    for share in shares:
        calls = tuple(
            call.replace(tensors=tuple(each.replace(picture=None) for each in call.tensors))
            for call in share.calls
        )
        yield share if kept < MOST_PICTURES else msgspec.structs.replace(share, calls=calls)
        kept += sum(each.picture is not None for call in share.calls for each in call.tensors)


def _perform(settings: Settings, task: Task) -> Verification:
    return task(settings)


def _checked(given: Mapping[str, str]) -> dict[str, str]:
    """Under the names that some op declares."""
    ops = [op for name in op_names() if isinstance(op := _op_named(name), Op)] if given else []
    tensors = (name for op in ops for name in op.inputs + op.outputs)
    keys = [f"{name}.{field}" for name in tensors for field in GIVEN_FIELDS]
    keys += [name for op in ops for name in op.attributes]
    return {key: str(value) for key, value in respell(given, keys, "--given name").items()}


def _verify_files(group: Sequence[Path | Unreadable], settings: Settings) -> Verification:
    files = [try_open(each) for each in group]
    results, counted = [], set[Path]()
    for dumped in calls_in(files):
        for part, result in _verified(dumped, settings):
            results.append(result)
            counted.update(part.paths)
    others = [file for file in files if file.path not in counted]
    return Verification(
        calls=tuple(results),
        other_files=len(others),
        warnings=tuple(
            file.message if isinstance(file, Unreadable) else f"{file.path}: {file.damage}"
            for file in others
            if isinstance(file, Unreadable) or file.damage
        ),
    )


def _verified(dumped: DumpedCall, settings: Settings) -> Iterator[tuple[DumpedCall, VerifiedCall]]:
    """A modelled call is one result. Of any other call, each modelled kernel is one."""
    result = verify_dumped(dumped, settings) if dumped.files or dumped.unreadable else None
    if result is None:
        for kernel in dumped.kernels:
            yield from _verified(kernel, settings)
        return
    yield dumped, result
    for kernel in dumped.kernels:
        if result.verdict == "skipped":
            # A kernel that differs is a finding all the same; one that agrees proves no call.
            alone = verify_dumped(kernel, settings)
            if alone and alone.verdict == "mismatch":
                yield kernel, alone
        elif kernel.damage:
            yield kernel, skipped(plain_name(kernel.name or ""), kernel, kernel.damage[0])


def verify_dumped(dumped: DumpedCall, settings: Settings) -> VerifiedCall | None:
    """None for an op that is not modelled."""
    op = _op_named(dumped.name) if dumped.name else None
    guessed = False
    if op is None and settings.op and (dumped.name is None or dumped.origin.after_fault):
        op = find_op(settings.op)
    elif dumped.name is None:
        return skipped(None, dumped, next(iter(dumped.damage), _UNNAMED))
    elif op is None and (dumped.origin.after_fault or dumped.label.endswith(".core")):
        alike = (_op_named(name) for name in op_names() if names_kernel(dumped.name, name))
        op, guessed = next((each for each in alike if isinstance(each, KernelOp)), None), True
    if isinstance(op, MissingPlugin):
        return skipped(dumped.name, dumped, str(op))
    if op is None or type(op).rebuild is Op.rebuild:
        return None
    return verify_call(op, dumped, settings, guessed)


@lru_cache(maxsize=4096)
def _op_named(dumped: str) -> Op | MissingPlugin | None:
    """The op that a dump's name means, or why its plugin does not load."""
    key = name_key(plain_name(dumped))
    name = next((name for name in op_names() if name_key(name) == key), None)
    try:
        return None if name is None else find_op(name)
    except MissingPlugin as error:
        return error
