"""Puts a side on the disk, asks davsim for its verdict, and holds that against the oracle."""

import traceback
from collections import defaultdict
from typing import NamedTuple

import davsim

from . import oracle

RAISED = 3
"""In place of an exit status, for an exception that is no `DavsimError`."""


class Verdict(NamedTuple):
    pair: str
    kind: str
    status: int
    complaint: str | None
    """Why the verdict is wrong, if it is."""


def ask(command, *paths):
    """The exit status of a command, and its reasons."""
    try:
        if command == "verify":
            result = davsim.verify(*paths)
            return int(result.exit_status), [each.reason for each in result.calls if each.reason]
        result = davsim.compare_files(*paths)
        wrong = [each.name for each in result.tensors if each.verdict == "different"]
        return int(result.exit_status), [*wrong, *result.differences, *result.unjudged]
    except davsim.DavsimError as error:
        return 2, [str(error)]
    except Exception:
        return RAISED, [traceback.format_exc(limit=-2)]


class Folder:
    """A folder that is given its whole content each time, and writes only what is new."""

    def __init__(self, path):
        self.path, self._files = path, {}
        path.mkdir(parents=True)

    def hold(self, files, keep=()):
        """Folders that end up empty are removed, but for those in `keep`."""
        for name in [name for name, data in self._files.items() if files.get(name) != data]:
            (self.path / name).unlink()
        for name, data in files.items():
            if self._files.get(name) != data:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).write_bytes(data)
        for folder in [*self.path.glob("*/*/"), *self.path.glob("*/")]:
            if folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()
        for name in keep:
            (self.path / name).mkdir(parents=True, exist_ok=True)
        self._files = files
        return self.path


class Bench:
    """Where one program is tried: a scratch folder, a seeded choice, and the verdicts so far."""

    def __init__(self, folder, name, random, most):
        self.folder, self.name, self.random, self.most = folder, name, random, most
        self.verdicts = []
        self._folders = 0

    def new_folder(self):
        self._folders += 1
        return Folder(self.folder / f"side{self._folders}")

    def some(self, changes):
        """At most `most` changes, of as many kinds as that allows."""
        groups = defaultdict(list)
        for each in changes:
            groups[each.kind, each.part].append(each)
        ranked = [
            (turn, self.random.random(), each)
            for group in groups.values()
            for turn, each in enumerate(self.random.sample(group, len(group)))
        ]
        return [each for *_, each in sorted(ranked, key=lambda row: row[:2])[: self.most]]

    def judge(self, pair, change, *paths, allowed=None):
        """Record one verdict, and return its exit status. `allowed` narrows the oracle's."""
        status, reasons = ask(pair.split()[0], *paths)
        fitting = oracle.allowed(pair, change) & (allowed or oracle.ANY)
        is_untouched = change.kind == "untouched"
        complaint = None
        if status not in fitting or (is_untouched and status and not reasons):
            place = f"{self.name}: {change.part} {change.where}"
            complaint = f"exit {status}, not {sorted(fitting)}: {place}: {reasons[:2]}"
        self.verdicts.append(Verdict(pair, change.kind, status, complaint))
        return status
