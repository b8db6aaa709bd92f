"""The C side of every op that has a `c_api`: its header and its entries in the shim."""

import re
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import NamedTuple

from davsim import CApi, InputError, Op, Parameter, find_op, op_names

INCLUDE = Path(__file__).with_name("include")
"""The headers that belong to no op."""


class CType(NamedTuple):
    declared: str
    """What stands before the parameter's name in a prototype."""
    in_kit: str
    """The argument in a kit's program, from its slot among the tensors or attributes of `a`."""


# The shim sends an argument with the overload of `encode` for its type, in shim/channel.h.
C_TYPES = {
    "input": CType("const aclTensor *", "a.tensor({})"),
    "output": CType("aclTensor *", "a.tensor({})"),
    "input_list": CType("const aclTensorList *", "a.list({})"),
    "output_list": CType("aclTensorList *", "a.list({})"),
    "int": CType("int64_t ", "a[{}].number"),
    "bool": CType("bool ", "a[{}].number != 0"),
    "dtype": CType("aclDataType ", "static_cast<aclDataType>(a[{}].number)"),
    "str": CType("char *", "const_cast<char *>(a[{}].text)"),
    "float": CType("double ", "a[{}].real"),
    "int_list": CType("aclIntArray *", "a.array({})"),
}

_PLAN_RESULTS = ("uint64_t *workspaceSize", "aclOpExecutor **executor")
_LAUNCH = "void *workspace, uint64_t workspaceSize, aclOpExecutor *executor, aclrtStream stream"

# Functions that are no ops, and that CANN declares in an op's header. shim/ops.cpp has them.
_HELPERS = {
    "aclnnop/aclnn_npu_format_cast.h": """\
/* The caller frees *dstShape with delete[]. */
aclnnStatus aclnnNpuFormatCastCalculateSizeAndFormat(
    const aclTensor *srcTensor, int dstFormat, int additionalDtype, int64_t **dstShape,
    uint64_t *dstShapeSize, int *actualFormat);

""",
}

_HEADER = """\
/* Written by davsim from the parameters of its ops. */
#ifndef {guard}
#define {guard}

#include "{root}aclnn/aclnn_base.h"

#ifdef __cplusplus
extern "C" {{
#endif

{declarations}#ifdef __cplusplus
}}
#endif

#endif
"""

_PROTOTYPES = """\
aclnnStatus {name}GetWorkspaceSize(
    {parameters});

aclnnStatus {name}(
    {launch});

"""

_ENTRIES = """\
DAVSIM_EXPORT aclnnStatus {name}GetWorkspaceSize({parameters}) {{
    return ::davsim::plan({arguments});
}}
DAVSIM_EXPORT aclnnStatus {name}({launch}) {{
    return ::davsim::launch("{name}", workspace, workspaceSize, executor, stream);
}}
"""

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_HEADER_PATH = re.compile(r"([\w-]+/)*[\w-]+\.h", re.ASCII)


class Signature(NamedTuple):
    """An op as C sees it."""

    name: str
    api: CApi
    parameters: tuple[Parameter, ...]

    @classmethod
    def of(cls, op: Op) -> "Signature":
        """Make an op's signature. Raises `InputError` if it has no C API that C can express."""
        if op.c_api is None:
            raise InputError(f"{op.name} has no public aclnn API")
        parameters = tuple(each for each in op.parameters if each.in_aclnn)
        signature = cls(op.name, op.c_api, parameters)
        problem = signature._problem()
        if problem:
            raise InputError(f"{op.name} cannot be declared in C: {problem}")
        return signature

    def _problem(self) -> str | None:
        if not isinstance(self.api, CApi):
            return f"its c_api is {self.api!r}, and must be a davsim.CApi"
        if not isinstance(self.api.null_status, int):
            return f"its null_status is {self.api.null_status!r}, and must be a number"
        if self.api.fault_core not in ("vector", "cube"):
            return f"its fault_core is {self.api.fault_core!r}, and must be 'vector' or 'cube'"
        if not _HEADER_PATH.fullmatch(self.api.header) or (INCLUDE / self.api.header).exists():
            return f"its header is {self.api.header!r}, and must be a new one, like aclnnop/name.h"
        for name in (self.name, *self.api.libraries, *(each.name for each in self.parameters)):
            if not _IDENTIFIER.fullmatch(name):
                return f"{name!r} is not a C identifier"
        if self.name.islower():
            return "its name needs a capital letter, or it could hide a function of the C library"
        if self.name in _runtime_names():
            return "the runtime's headers already use its name"
        for each in self.parameters:
            if each.kind not in C_TYPES:
                return f"{each.name} is of the kind {each.kind!r}, which has no C type"
        return None

    def prototypes(self) -> str:
        declared = self._declared(each.name for each in self.parameters)
        return _PROTOTYPES.format(name=self.name, parameters=declared, launch=_LAUNCH)

    def shim_entries(self) -> str:
        # Numbered, so that a plugin's name for a parameter cannot break the shim of all ops.
        names = [f"p{index}" for index in range(len(self.parameters))]
        first = [f'"{self.name}"', f"{self.api.null_status:d}", "workspaceSize", "executor"]
        return _ENTRIES.format(
            name=self.name,
            parameters=self._declared(names),
            arguments=", ".join([*first, *names]),
            launch=_LAUNCH,
        )

    def _declared(self, names: Iterable[str]) -> str:
        """The parameters of `GetWorkspaceSize`, under these names."""
        declared = []
        for parameter, name in zip(self.parameters, names, strict=True):
            c_type = C_TYPES[parameter.kind].declared
            if parameter.kind.startswith("output") and self.api.const_outputs:
                c_type = f"const {c_type}"
            declared.append(c_type + name)
        return ",\n    ".join([*declared, *_PLAN_RESULTS])


@cache
def _runtime_names() -> set[str]:
    text = "".join(header.read_text() for header in INCLUDE.rglob("*.h"))
    return set(re.findall(r"\b(?:acl|ACL)\w+", text))


def installed_signatures() -> tuple[list[Signature], list[str]]:
    """The signatures of the installed ops, and why each broken plugin has none."""
    signatures, problems = {}, []
    for name in op_names():
        try:
            with redirect_stdout(sys.stderr):  # Scripts take a path from our standard output.
                op = find_op(name)
            if op.c_api is not None:
                signatures[op.name] = Signature.of(op)
        except InputError as error:
            problems.append(str(error))
        except Exception as error:  # Whatever one plugin does wrong, the others keep working.
            problems.append(f"{name} cannot be declared in C: {error!r}")
    return list(signatures.values()), problems


def op_headers(signatures: Iterable[Signature]) -> dict[str, str]:
    """The text of each header, by the path that a program includes."""
    declarations = dict(_HELPERS)
    for each in signatures:
        declarations[each.api.header] = declarations.get(each.api.header, "") + each.prototypes()
    return {
        path: _HEADER.format(
            guard="DAVSIM_" + re.sub(r"\W", "_", path).upper(),
            root="../" * path.count("/"),
            declarations=text,
        )
        for path, text in declarations.items()
    }
