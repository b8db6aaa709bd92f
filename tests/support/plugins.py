"""Installs plugins into this process, as pip would into an environment."""

import sys
from contextlib import contextmanager

import pytest

from davsim.cli.group import _commands
from davsim.runtime.plugins import _entries, find_op
from davsim_ops.weight_quant_preprocess.plugins import plugin_entries

_CACHES = (_commands, _entries, find_op, plugin_entries)


@contextmanager
def installed(folder, package, source, **groups):
    """`groups` gives, for a group such as `flows`, each entry point's name and attribute."""
    site = folder / package
    info = site / f"{package}-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    lines = []
    for group, entries in groups.items():
        lines.append(f"[davsim.{group}]")
        lines += [f"{name} = {package}:{attribute}" for name, attribute in entries.items()]
    (info / "entry_points.txt").write_text("\n".join(lines))
    (site / f"{package}.py").write_text(source)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(site)
            _forget()
            yield
    finally:
        sys.modules.pop(package, None)
        _forget()


def _forget():
    for each in _CACHES:
        each.cache_clear()
