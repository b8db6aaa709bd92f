"""Builds the folder that stands in for `ASCEND_HOME_PATH`, once for each installation."""

import os
import shlex
import shutil
import site
import subprocess
import sys
from hashlib import sha256
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

from davsim import InputError, atomic_folder

LIBRARIES = ("ascendcl", "acl_rt", "nnopbase", "opapi", "opapi_math", "opapi_nn")

_PACKAGE = Path(__file__).parent
_SHIM = "libdavsim_acl.so"
_COMPILERS = ("g++", "c++", "clang++")
_FLAGS = ("-std=c++11", "-O1", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden")
# The descriptors above the shim's two are the program's: holding its pipes would keep them open.
_BOOTSTRAP = f"""\
import os, sys
os.closerange(5, min(os.sysconf("SC_OPEN_MAX"), 65536))
sys.path += sys.argv[1:]
from {__package__}.server import serve
serve()
"""


def acl_home() -> Path:
    """A folder with `include` and `lib64`. The first call compiles the shim.

    It lies under `DAVSIM_CACHE`, or else in the user's cache. `CXX` chooses the compiler.
    """
    if sys.platform != "linux":
        raise InputError(f"the C front door needs Linux, and this is {sys.platform}")
    compiler, interpreter = _compiler(), _interpreter_header()
    sources = sorted(path for part in ("include", "shim") for path in (_PACKAGE / part).rglob("*"))
    key = sha256(repr((compiler, _FLAGS, LIBRARIES, interpreter)).encode())
    for source in filter(Path.is_file, sources):
        key.update(source.read_bytes())
    home = _cache() / f"acl-{key.hexdigest()[:16]}"
    if not _is_built(home):
        try:
            with atomic_folder(home, lambda _: not _is_built(home)) as draft:
                _build(draft, home, compiler, interpreter)
        except InputError:
            if not _is_built(home):  # Otherwise another process built it meanwhile.
                raise
    return home


def _cache() -> Path:
    if chosen := os.environ.get("DAVSIM_CACHE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "davsim").resolve()


def _is_built(home: Path) -> bool:
    return (home / "lib64" / _SHIM).is_file() and (home / "include/acl/acl.h").is_file()


def _compiler() -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    try:
        candidates = [[chosen], shlex.split(chosen)] if chosen else [[name] for name in _COMPILERS]
    except ValueError as error:
        raise InputError(f"CXX cannot be read as a command: {error}") from None
    for program, *flags in candidates:
        if path := shutil.which(program):
            return [path, *flags]
    sought = f"CXX is {chosen!r}" if chosen else f"none of {', '.join(_COMPILERS)} is on PATH"
    raise InputError(f"no C++ compiler was found ({sought}): install g++, or set CXX to one")


def _interpreter_header() -> str:
    """How the shim finds this installation. The child runs isolated from `PYTHONPATH`."""
    specs = map(find_spec, ("davsim", "davsim_ops", "numpy", "msgspec"))
    folders = [Path(spec.origin).parents[1] for spec in specs if spec and spec.origin]
    folders.append(Path(str(distribution("davsim").locate_file(""))))
    if site.ENABLE_USER_SITE:
        folders.append(Path(site.getusersitepackages()))
    import_path = dict.fromkeys(_c_string(str(folder.absolute())) for folder in folders)
    return (
        # Not resolved: a virtual environment's interpreter is a link that leads out of it.
        f"static const char kPython[] = {_c_string(sys.executable)};\n"
        f"static const char kBootstrap[] = {_c_string(_BOOTSTRAP)};\n"
        f"static const char *const kImportPath[] = {{{', '.join(import_path)}}};\n"
    )


def _c_string(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'


def _build(draft: Path, home: Path, compiler: list[str], interpreter: str) -> None:
    for header in (_PACKAGE / "include").rglob("*.h"):  # Not copytree: it keeps read-only modes.
        copy = draft / header.relative_to(_PACKAGE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(header, copy)
    (libraries := draft / "lib64").mkdir()
    (draft / "interpreter.h").write_text(interpreter)
    # One translation unit, so that the standard headers are parsed once.
    sources = sorted((_PACKAGE / "shim").glob("*.cpp"))
    (draft / "shim.cpp").write_text("".join(f'#include "{each.name}"\n' for each in sources))
    command = [
        *compiler,
        *_FLAGS,
        *(f"-I{folder}" for folder in (draft, draft / "include", _PACKAGE / "shim")),
        str(draft / "shim.cpp"),
        # With its path as its soname the library needs no LD_LIBRARY_PATH, and loads once.
        *("-Xlinker", f"-soname={home / 'lib64' / _SHIM}", "-o", str(libraries / _SHIM)),
    ]
    ran = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if ran.returncode or not (libraries / _SHIM).is_file():
        lines = ran.stderr.strip().splitlines() or [f"exit status {ran.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise InputError(f"the C++ compiler {compiler[0]} cannot build the shim: {cause:.300}")
    (draft / "shim.cpp").unlink()
    (draft / "interpreter.h").unlink()
    for name in LIBRARIES:
        (libraries / f"lib{name}.so").symlink_to(_SHIM)
