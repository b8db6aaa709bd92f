"""The op headers and the shim's entries, which are written from the ops' parameters."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from davsim import CApi, InputError, KernelOp, Parameter, find_op
from davsim_ops.frontends.acl.signatures import Signature, op_headers
from support.cpp import EXAMPLES, build, run

# CANN's prototypes. CT is `const aclTensor*`, and T is `aclTensor*`.
MATMUL = (
    "CT x1, CT x2, CT x1Scale, CT x2Scale, CT yScale, CT x1Offset, CT x2Offset, CT yOffset, "
    "CT bias, bool transposeX1, bool transposeX2, int64_t groupSize, T out"
)
PROTOTYPES = {
    "aclnnWeightQuantPreprocess": (
        "aclnn_weight_quant_preprocess.h",
        "CT weight, CT weightScale, CT weightOffsetOptional, CT biasOptional, aclDataType xDtype, "
        "aclDataType xScaleDtype, int64_t kGroupSize, T outWeight, T outWeightScale, "
        "T outWeightOffsetOptional, T outBiasOptional",
    ),
    "aclnnNpuFormatCast": ("aclnn_npu_format_cast.h", "CT srcTensor, T dstTensor"),
    "aclnnInplaceCopy": ("aclnn_copy.h", "T selfRef, CT src"),
    "aclnnQuantMatmulV5": ("aclnn_quant_matmul_v5.h", MATMUL),
    "aclnnQuantMatmulWeightNz": ("aclnn_quant_matmul_weight_nz.h", MATMUL),
    "aclnnTransQuantParamV2": ("aclnn_trans_quant_param_v2.h", "CT scale, CT offset, CT out"),
    "aclnnTransQuantParamV3": (
        "aclnn_trans_quant_param_v3.h",
        "CT scale, CT offset, int64_t roundMode, CT out",
    ),
}


def tokens(text):
    return " ".join(re.findall(r"\w+|\S", text))


@pytest.mark.parametrize("op", PROTOTYPES)
def test_a_header_has_canns_prototypes(home, op):
    header, parameters = PROTOTYPES[op]
    parameters = parameters.replace("CT ", "const T ").replace("T ", "aclTensor* ")
    plan = f"{parameters}, uint64_t* workspaceSize, aclOpExecutor** executor"
    launch = "void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream"
    written = tokens((home / "include/aclnnop" / header).read_text())
    assert tokens(f"aclnnStatus {op}GetWorkspaceSize({plan});") in written
    assert tokens(f"aclnnStatus {op}({launch});") in written


@pytest.mark.parametrize("op", PROTOTYPES)
def test_only_the_matmuls_fault_on_a_cube_core(op):
    assert (find_op(op).c_api.fault_core == "cube") == ("Matmul" in op)


def op_with(**members):
    members = {"name": "Mine", "c_api": CApi("mine.h"), "plan_launch": None} | members
    return type("Mine", (KernelOp,), members)()


def test_ops_may_share_a_header():
    text = op_headers(Signature.of(op_with(name=name)) for name in ("One", "Two"))["mine.h"]
    assert re.findall(r"(\w+)GetWorkspaceSize", text) == ["One", "Two"]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"c_api": None}, "has no public aclnn API"),
        ({"c_api": "mine.h"}, "must be a davsim.CApi"),
        ({"c_api": CApi("../mine.h")}, "its header is '../mine.h'"),
        ({"c_api": CApi("acl/acl.h")}, "must be a new one"),
        ({"c_api": CApi("mine.h", "cube")}, "its null_status is 'cube'"),
        ({"c_api": CApi("mine.h", fault_core="scalar")}, "its fault_core is 'scalar'"),
        ({"name": "My-Op"}, "'My-Op' is not a C identifier"),
        ({"name": "abs"}, "needs a capital letter"),
        ({"name": "aclnnInit"}, "already use its name"),
        ({"parameters": (Parameter("x", "complex"),)}, "'complex', which has no C type"),
    ],
)
def test_what_c_cannot_declare_is_named(members, cause):
    with pytest.raises(InputError, match=cause):
        Signature.of(op_with(**members))


REVERSE_FROM_C = """
#include <stdio.h>
#include "acl/acl.h"
#include "aclnnop/reverse.h"
#include "cubed.h"

int main(void) {
    char text[] = "stressed";
    const int64_t size = 8;
    void *src, *dst;
    uint64_t workspace;
    aclOpExecutor *executor;
    if (aclInit(NULL) || aclrtSetDevice(0) || aclrtMalloc(&src, 8, ACL_MEM_MALLOC_HUGE_FIRST) ||
        aclrtMalloc(&dst, 8, ACL_MEM_MALLOC_HUGE_FIRST)) return 1;
    aclTensor *in = aclCreateTensor(&size, 1, ACL_UINT8, NULL, 0, ACL_FORMAT_ND, &size, 1, src);
    aclTensor *out = aclCreateTensor(&size, 1, ACL_UINT8, NULL, 0, ACL_FORMAT_ND, &size, 1, dst);
    if (aclrtMemcpy(src, 8, text, 8, ACL_MEMCPY_HOST_TO_DEVICE) ||
        ReverseGetWorkspaceSize(in, out, &workspace, &executor) ||
        Reverse(NULL, workspace, executor, NULL) || aclrtSynchronizeStream(NULL) ||
        aclrtMemcpy(text, 8, dst, 8, ACL_MEMCPY_DEVICE_TO_HOST)) return 2;
    puts(text);
    aclSetRawTensorAddr(in, text); /* Not device memory, so a launch faults. */
    ReverseGetWorkspaceSize(in, out, &workspace, &executor);
    Reverse(NULL, workspace, executor, NULL);
    printf("%d ", aclrtSynchronizeStream(NULL));
    CubedGetWorkspaceSize(in, out, &workspace, &executor);
    Cubed(NULL, workspace, executor, NULL);
    printf("%d %d", aclrtSynchronizeStream(NULL), CubedGetWorkspaceSize(in, out, NULL, NULL));
    return aclFinalize();
}
"""

AWKWARD_PLUGIN = """
import davsim
from davsim_reverse import Reverse

print("a plugin that talks")

class Cubed(Reverse):
    name = "Cubed"
    c_api = davsim.CApi("cubed.h", null_status=561103, fault_core="cube")

class Dashed(Reverse):
    name = "Not-C"

class Text(Reverse):  # The shim has a type of this name.
    name = "Text"
    parameters = (davsim.Parameter("default", "input"),)
    c_api = davsim.CApi("text.h")

class Nameless(davsim.KernelOp):
    c_api = davsim.CApi("nameless.h")
    plan_launch = None

CUBED, DASHED, TEXT, NAMELESS = Cubed(), Dashed(), Text(), Nameless()
"""

ENTRY_POINTS = """
[davsim.ops]
Reverse = davsim_reverse:REVERSE
Cubed = awkward:CUBED
Not-C = awkward:DASHED
Text = awkward:TEXT
Nameless = awkward:NAMELESS
Broken = no_such_module:OP
"""


def test_the_example_plugin_reaches_c_and_a_kit_beside_broken_ones(home, tmp_path):
    metadata = tmp_path / "site/plugins-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "site/awkward.py").write_text(AWKWARD_PLUGIN)
    shutil.copy(EXAMPLES / "plugin/davsim_reverse.py", tmp_path / "site")

    def davsim(*args):
        variables = {"PYTHONPATH": tmp_path / "site", "DAVSIM_CACHE": home.parent}
        command = (sys.executable, "-m", "davsim", *args)
        ran = run(*command, cwd=tmp_path, PATH=os.environ["PATH"], **variables)
        assert ran.returncode == 0, ran.stderr
        return ran

    built = davsim("acl-home")
    with_plugins = Path(built.stdout.strip())
    assert with_plugins.parent == home.parent
    assert with_plugins != home
    left_out = re.findall(r"left out: (?:the plugin for )?(\S+)", built.stderr)
    assert left_out == ["Broken", "Nameless", "Not-C"]

    (tmp_path / "main.c").write_text(REVERSE_FROM_C)
    ran = run(build(with_plugins, tmp_path / "main.c", tmp_path / "main", compiler="gcc"))
    assert (ran.returncode, ran.stdout.split()) == (0, ["desserts", "507035", "507015", "561103"])

    davsim("kit", EXAMPLES / "plugin/reverse.json", "-o", "card")
    run(build(with_plugins, tmp_path / "card/kit.cpp", tmp_path / "card/kit"))
    assert (tmp_path / "card/results/0000.dst.bin").read_bytes() == bytes([4, 3, 2, 1])
    assert json.loads(davsim("verify", "card", "--json").stdout)["verdict"] == "match"
