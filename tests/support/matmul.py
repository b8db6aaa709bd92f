"""Well-formed matmul calls as case JSON, and a reader of fixes that acts as a user would."""

import copy
import json
import re

import davsim

V5, NZ = "aclnnQuantMatmulV5", "aclnnQuantMatmulWeightNz"
C0_32 = "FRACTAL_NZ_C0_32"


def cd(a, b):
    return -(-a // b)


def tensor(dtype, *shape, **fields):
    return {"dtype": dtype, "shape": list(shape), **fields}


def matmul_case(op=NZ, mx=False, m=4, k=128, n=40, attrs=(), **tensors):
    rows, columns = (k, n) if op == NZ and not mx else (n, k)
    fractal = {"format": C0_32, "storage_shape": [cd(columns, 32), cd(rows, 16), 16, 32]}
    usual = {
        "x1": tensor("FLOAT8_E4M3FN", m, k),
        "x2": tensor("FLOAT4_E2M1", rows, columns, **(fractal if op == NZ else {})),
        "out": tensor("BF16", m, n),
    }
    if mx:
        usual["x1Scale"] = tensor("FLOAT8_E8M0", m, cd(k, 64), 2)
        usual["x2Scale"] = tensor("FLOAT8_E8M0", n, cd(k, 64), 2)
    else:
        usual["x2Scale"] = tensor("BF16", *((cd(k, 32), n) if op == NZ else (n, cd(k, 32))))
        usual["yScale"] = tensor("UINT64", 1, n)
    flags = {"transposeX1": False, "transposeX2": op == V5 or mx, "groupSize": 32}
    return {"id": "mm", "op": op, "tensors": usual | tensors, "attrs": flags | dict(attrs)}


INT8, INT4, FP4, E8M0 = "INT8", "INT4", "FLOAT4_E2M1", "FLOAT8_E8M0"
OPERANDS = {
    "MX_A8W8": "FLOAT8_E4M3FN",
    "MX_A4W4": FP4,
    "INT8_TC": INT8,
    "INT8_KC": INT8,
    "INT8_GB": INT8,
    "INT4_KG": INT4,
}
ENTRIES = [(mode, V5) for mode in OPERANDS] + [(mode, NZ) for mode in list(OPERANDS)[:4]]
BLOCKS = 1 << 32 | 128 << 16 | 128


def mode_case(
    mode, op=V5, m=6, k=1024, n=256, x1_turned=False, x2_turned=True, attrs=(), **tensors
):
    """A good call of a mode outside A8W4, with a bias where the mode takes one."""

    def turned(is_turned, dtype, first, second, *pair):
        return tensor(dtype, *((second, first) if is_turned else (first, second)), *pair)

    usual = {
        "x1": turned(x1_turned, OPERANDS[mode], m, k),
        "x2": turned(x2_turned, OPERANDS[mode], k, n),
        "bias": tensor("FLOAT", n),
        "out": tensor("BF16", m, n),
    }
    if op == NZ:
        (rows, columns), c0 = usual["x2"]["shape"], 64 if mode == "MX_A4W4" else 32
        storage = [cd(columns, c0), cd(rows, 16), 16, c0]
        usual["x2"] |= {"format": "FRACTAL_NZ", "storage_shape": storage}
    mx = {
        "x1Scale": turned(x1_turned, E8M0, m, cd(k, 64), 2),
        "x2Scale": turned(x2_turned, E8M0, cd(k, 64), n, 2),
    }
    blocks = {
        "x1Scale": turned(x1_turned, "FLOAT", m, cd(k, 128)),
        "x2Scale": turned(x2_turned, "FLOAT", cd(k, 128), cd(n, 128)),
    }
    groups = {
        "x1Scale": tensor("FLOAT", m, 1),
        "x2Scale": tensor("FLOAT", cd(k, 256), n),
        "x2Offset": tensor("FLOAT16", cd(k, 256), n),
        "bias": None,
    }
    own, group_size = {
        "INT8_TC": ({"x2Scale": tensor("UINT64", n), "bias": tensor("INT32", n)}, 0),
        "INT8_KC": ({"x1Scale": tensor("FLOAT", m), "x2Scale": tensor("FLOAT", n)}, 0),
        "INT8_GB": (blocks, BLOCKS),
        "INT4_KG": (groups, 256),
    }.get(mode, (mx, 32))
    flags = {"transposeX1": x1_turned, "transposeX2": x2_turned, "groupSize": group_size}
    return {"id": "mm", "op": op, "tensors": usual | own | tensors, "attrs": flags | dict(attrs)}


def check(case, **choices):
    return davsim.check_case(davsim.parse_case(case), choices=choices)


def rules(findings):
    return [each.rule for each in findings]


def _set(case, name, **fields):
    case["tensors"][name] = (case["tensors"].get(name) or {}) | fields


def _dense(case, name, shape, strides=None, **fields):
    dtype = (case["tensors"].get(name) or {"dtype": "UINT64"})["dtype"]
    strided = {"strides": json.loads(strides)} if strides else {}
    case["tensors"][name] = tensor(dtype, *json.loads(shape), **strided) | fields


def _fractal(case, shape, storage):
    _dense(case, "x2", shape, dtype="FLOAT4_E2M1", format=C0_32, storage_shape=json.loads(storage))


def _view(case, name, shape, strides, storage):
    fields = {"shape": shape, "strides": strides or "null", "storage_shape": storage or shape}
    _set(case, name, offset=0, **{key: json.loads(text) for key, text in fields.items()})


_LIST = r"(\[[-\d, ]*\])"
ACTIONS = {
    r"pass null for (\w+)": lambda c, name: c["tensors"].pop(name),
    rf"pass (\w+) as dense {_LIST}": _dense,
    rf"view (\w+) as {_LIST}": lambda c, n, s: _set(c, n, shape=json.loads(s), strides=None),
    rf"pass (\w+) as {_LIST}(?: with strides {_LIST})?(?: in the storage {_LIST})?": _view,
    rf"pass x2 as FP4 {_LIST} in {C0_32} with the storage {_LIST}": _fractal,
    r"pass (\w+) in ND": lambda c, name: _set(c, name, format="ND"),
    r"pass x1Scale in FLOAT8_E8M0": lambda c: _dense(c, "x1Scale", "[1, 1, 2]", dtype="e8m0"),
    r"(?:cast x2 to|label x2|cast again, from the ND weight to) (\w+)": lambda c, format: _set(
        c, "x2", format=format
    ),
    r"set (\w+) to (\w+)": lambda c, name, value: c["attrs"].update({name: json.loads(value)}),
    r"make (\w+) ([A-Z]\w+)": lambda c, name, dtype: _set(c, name, dtype=dtype),
    rf"give (\w+) the storage {_LIST}": lambda c, n, s: _set(c, n, storage_shape=json.loads(s)),
    rf"give (\w+) the strides {_LIST}": lambda c, n, s: _set(c, n, strides=json.loads(s)),
    r"call (aclnn\w+)": lambda c, op: c.update(op=op),
}


def fixed(case, hint, actions=None):
    """The case after each alternative of a hint that edits arguments."""
    fix = re.sub(r"(pass \w+) as dense (\[[^]]*\]), or as", r"\1 as dense \2, or \1 as", hint)
    for alternative in fix.split("; likely cause")[0].split(", or "):
        edited, acted = copy.deepcopy(case), False
        for pattern, act in (actions or ACTIONS).items():
            for match in re.finditer(pattern, alternative):
                act(edited, *match.groups())
                acted = True
        if acted:
            yield edited


def without_expect(case):
    """A conformance case with no `expect`, so that `check` gives the call's own verdict."""
    return {key: value for key, value in case.items() if key != "expect"}
