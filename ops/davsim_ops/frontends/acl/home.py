"""Builds the folder that stands in for `ASCEND_HOME_PATH`, once for each set of ops."""

import os
import shlex
import shutil
import site
import subprocess
import sys
from hashlib import sha256
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from davsim import InputError, atomic_folder, writing

from .signatures import INCLUDE, installed_signatures, op_headers

LIBRARIES = (
    "ascendcl",
    "acl_rt",
    "nnopbase",
    "opapi",
    "opapi_math",
    "opapi_nn",
    "opapi_transformer",
)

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
    """Return a folder with `include` and `lib64`. The first call compiles the shim.

    It lies under `DAVSIM_CACHE`, or else in the user's cache. `CXX` chooses the compiler.
    It offers every installed op that has a `c_api`; a broken plugin is left out.
    """
    if sys.platform != "linux":
        raise InputError(f"the C front door needs Linux, and this is {sys.platform}")
    compiler, sources = _compiler(), _sources()
    key = sha256(repr((compiler, _FLAGS, LIBRARIES, sorted(sources.items()))).encode())
    home = _cache() / f"acl-{key.hexdigest()[:16]}"
    if not _is_built(home):
        try:
            with atomic_folder(home, lambda _: not _is_built(home)) as draft:
                _build(draft, home, compiler, sources)
        except InputError:
            if not _is_built(home):  # Otherwise another process built it meanwhile.
                raise
    return home


def _sources() -> dict[str, str]:
    """All that the folder is built from: the text of each file, by its path in the folder."""
    shim = sorted((_PACKAGE / "shim").iterdir())
    sources = {
        str(path.relative_to(_PACKAGE)): path.read_text() for path in (*INCLUDE.rglob("*.h"), *shim)
    }
    signatures, _ = installed_signatures()
    for path, text in op_headers(signatures).items():
        sources[f"include/{path}"] = text
    sources["shim/entries.h"] = "".join(each.shim_entries() for each in signatures)
    sources["shim/interpreter.h"] = _interpreter_header()
    # One translation unit, so that the standard headers are parsed once.
    units = [path.name for path in shim if path.suffix == ".cpp"]
    sources["shim/all.cpp"] = "".join(f'#include "{name}"\n' for name in units)
    return sources


def _cache() -> Path:
    chosen = os.environ.get("DAVSIM_CACHE")
    if chosen:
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
        path = shutil.which(program)
        if path:
            return [path, *flags]
    sought = f"CXX is {chosen!r}" if chosen else f"none of {', '.join(_COMPILERS)} is on PATH"
    raise InputError(f"no C++ compiler was found ({sought}): install g++, or set CXX to one")


def _interpreter_header() -> str:
    """How the shim finds davsim and its plugins. The child runs isolated from `PYTHONPATH`."""
    specs = map(find_spec, ("davsim", "davsim_ops", "numpy", "msgspec"))
    folders = [Path(spec.origin).parents[1] for spec in specs if spec and spec.origin]
    groups = ("davsim.ops", "davsim.flows")
    providers = [entry.dist for group in groups for entry in entry_points(group=group)]
    folders += sorted({Path(str(each.locate_file(""))) for each in providers if each})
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


def _build(draft: Path, home: Path, compiler: list[str], sources: dict[str, str]) -> None:
    with writing(home):
        for name, text in sources.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_text(text)
    libraries = draft / "lib64"
    libraries.mkdir()
    command = [
        *compiler,
        *_FLAGS,
        f"-I{draft / 'include'}",
        str(draft / "shim/all.cpp"),
        # With its path as its soname the library needs no LD_LIBRARY_PATH, and loads once.
        *("-Xlinker", f"-soname={home / 'lib64' / _SHIM}", "-o", str(libraries / _SHIM)),
    ]
    ran = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if ran.returncode or not (libraries / _SHIM).is_file():
        lines = ran.stderr.strip().splitlines() or [f"exit status {ran.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise InputError(f"the C++ compiler {compiler[0]} cannot build the shim: {cause:.300}")
    shutil.rmtree(draft / "shim")
    for name in LIBRARIES:
        (libraries / f"lib{name}.so").symlink_to(_SHIM)
