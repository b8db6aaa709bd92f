"""Which trials a campaign makes. Each has a seed of its own, so it can be run alone."""

import warnings
from collections.abc import Callable
from itertools import product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

import davsim

from . import programs, trials
from .judging import Bench


class Size(NamedTuple):
    cases: int
    """Of each op, and one more for every `groups` groups of cases that it has."""
    groups: int
    variants: int
    """The most layouts of devices that a program gets, and flows that a manifest gets."""
    changes: int
    """In each trial."""


QUICK = Size(cases=1, groups=100, variants=1, changes=4)
LARGE = Size(cases=2, groups=10, variants=3, changes=35)


class Trial(NamedTuple):
    name: str
    function: Callable
    arguments: tuple
    changes: int
    seed: int

    def run(self):
        with TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore", davsim.QuirkWarning)
            random = Random(f"{self.seed} {self.name}")
            bench = Bench(Path(folder), self.name, random, self.changes)
            self.function(bench, *self.arguments)
        return bench.verdicts


def _trial(size, seed, function, *arguments):
    words = [getattr(each, "name", str(each)) for each in arguments]
    return Trial(" ".join([function.__name__, *words]), function, arguments, size.changes, seed)


def ops_that_run():
    """aclnnGroupedMatmulV5 refuses the one grouped mode that is modelled."""
    return [op for op in davsim.op_names() if op != "aclnnGroupedMatmulV5"]


def trials_of_op(op, size, seed):
    random = Random(f"{seed} {op}")
    count = size.cases + len(programs.cases_by_op()[op]) // size.groups
    for program in programs.of_op(op, count, random):
        for mode in ("all", "output"):
            layout = random.choice(["one device", "replicas"])
            yield _trial(size, seed, trials.dumps, program, mode, layout)
        yield _trial(size, seed, trials.traces, program)
        yield _trial(size, seed, trials.loose_files, program)
        if davsim.find_op(op).c_api:
            yield _trial(size, seed, trials.kit, program)


def trials_of_program(program, size, seed):
    random = Random(f"{seed} {program.name}")
    for mode in ("all", "output"):
        for layout in random.sample(list(trials.LAYOUTS), size.variants):
            yield _trial(size, seed, trials.dumps, program, mode, layout)
    yield _trial(size, seed, trials.traces, program)


def trials_of_manifests(size, seed):
    random = Random(seed)
    for tp, saved in product((1, 2), (False, True)):
        for flow in random.sample(["tcg", "mx"], 2)[: size.variants]:
            yield _trial(size, seed, trials.manifest, flow, tp, saved)


def every_trial(size, seed):
    for op in ops_that_run():
        yield from trials_of_op(op, size, seed)
    for program in programs.SEVERAL_CALLS:
        yield from trials_of_program(program, size, seed)
    yield from trials_of_manifests(size, seed)
