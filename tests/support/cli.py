"""Runs the command line in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from davsim.cli import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def objects(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def object(self):
        (only,) = self.objects
        return only


def davsim(*args):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as end:
        main([str(arg) for arg in args])
    return Ran(end.value.code, out.getvalue(), err.getvalue())


def error_of(*args):
    """The one message of a command that cannot do its job."""
    status, out, err = davsim(*args)
    assert (status, out, len(err.splitlines())) == (2, "", 1), (status, out, err)
    return err
