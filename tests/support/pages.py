"""Runs the examples on a page of the manual."""

import doctest
import io
import re
import subprocess
from contextlib import redirect_stdout

BLOCK = re.compile(r"^```(console|python)\n(.*?)^```", re.M | re.S)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.M)
_END = "-- end of command --"
_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
_namespace = {"__name__": "__main__"}


def run_python(source):
    """Runs in a process of the page's own, so that its blocks share their names."""
    if not source.startswith(">>>"):
        exec(source, _namespace)
        return
    test = doctest.DocTestParser().get_doctest(source, _namespace, "page", None, None)
    with redirect_stdout(io.StringIO()) as report:
        failed, _ = doctest.DocTestRunner(optionflags=_FLAGS).run(test, clear_globs=False)
    _namespace.update(test.globs)
    assert not failed, report.getvalue()


def start_shell():
    pipe = subprocess.PIPE
    return subprocess.Popen(["bash"], stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True)


def run_console(shell, block):
    """A command whose output is shown must print it; any other must succeed."""
    for command, shown in _COMMAND.findall(block):
        shell.stdin.write(f'{{ {command}\n}} </dev/null\nprintf "\\n{_END} $?\\n"\n')
        shell.stdin.flush()
        output = ""
        while (line := shell.stdout.readline()) and not line.startswith(_END):
            output += line
        if shown.strip():
            matches = doctest.OutputChecker().check_output(shown, output, _FLAGS)
            # An ellipsis on a line of its own may stand for no lines at all.
            loosely = re.sub(r"\s*^\s*\.\.\.$\s*", "...", shown, flags=re.M)
            matches = matches or doctest.OutputChecker().check_output(loosely, output, _FLAGS)
            assert matches, f"$ {command}\n{output}"
        else:
            assert line.split()[-1:] == ["0"], f"$ {command}\n{output}"
