"""A run, as text."""

from davsim.jobs import CaseResult, ExitStatus, LaunchSummary, RunResult

from .text import Lines, finding_lines, hint_lines, plural, table, wrap


def heading_lines(verdict: str, result: CaseResult) -> Lines:
    """The verdict on a case, and each expectation that it does not meet."""
    kind = " ".join(filter(None, (result.op, result.flow, result.mode)))
    status = "" if result.status is None else f", status {result.status}"
    yield from wrap(f"{verdict}: {result.id} ({kind}{status})")
    for unmet in result.unmet or ():
        yield from wrap(unmet, 2)


def run_lines(result: RunResult, brief: bool = False) -> Lines:
    """Show a run as text. With `brief`, a case that meets its expectations takes one line."""
    yield from heading_lines(_verdict(result), result)
    if brief and result.exit_status is ExitStatus.FINE and result.unmet is not None:
        return
    if result.rule:
        yield from wrap(f"rule {result.rule}: {result.message}", 2)
        if result.hint:
            yield from hint_lines(result.hint, 4)
    yield from wrap(result.fault or result.not_modelled or "", 2)
    for warning in result.warnings:
        label = "quirk" if warning.rule in result.quirks else "warning"
        if warning.op != result.op:
            label += f" from {warning.op},"
        yield from finding_lines(label, warning)
    if brief:
        return
    yield from table(map(_launch_row, result.launches))
    for name, tensor in result.outputs.items():
        yield from wrap(f"{name}: {tensor}", 2)
        yield f"    sha256 {(result.sha256 or {})[name]}"
    if result.generated:
        yield from wrap(f"generated inputs: {', '.join(result.generated)}", 2)
    if result.trace:
        yield from wrap(f"trace: {result.trace}", 2)


def _verdict(result: RunResult) -> str:
    if result.unmet:
        return "FAILED"
    if result.rule:
        return "REFUSED" if result.exit_status else "PASSED"
    if result.fault:
        return "FAULT"
    if result.not_modelled:
        return "NOT MODELLED"
    return "OK" if result.unmet is None else "PASSED"


def _launch_row(launch: LaunchSummary) -> tuple[str, ...]:
    tiling = launch.tiling or {}
    notes = [f"via {launch.via}"] if launch.via else []
    if "tiling_key" in tiling:
        notes.append(f"tiling key {tiling['tiling_key']}, block dim {tiling['block_dim']}")
    return launch.kernel, f"{plural(launch.size, 'byte')} to {launch.output}", ", ".join(notes)
