"""Writes calls as CANN's log prints them, from cases. It shares no code with the reader."""

import math

PIECE = 700
ARGUMENT_DTYPES = {
    "UNDEFINED": "undefined",
    "FLOAT": "float32",
    "FLOAT16": "float16",
    "BF16": "bfloat16",
    **{
        name: name.lower()
        for name in ("INT8", "HIFLOAT8", "FLOAT8_E5M2", "FLOAT8_E4M3FN", "FLOAT8_E8M0")
    },
    "FLOAT4_E2M1": "float4_e2m1",
}
_MATMUL = (
    "x1 x2 x1Scale x2Scale yScale x1Offset x2Offset yOffset bias "
    "transposeX1=0 transposeX2=0 groupSize=0",
    "out",
)
_A16 = (
    "x weight antiquantScale antiquantOffsetOptional quantScaleOptional quantOffsetOptional "
    "biasOptional",
    "y",
)
_GROUPED = (
    "x weight biasOptional scaleOptional offsetOptional antiquantScaleOptional "
    "antiquantOffsetOptional perTokenScaleOptional activationInputOptional "
    "activationQuantScaleOptional activationQuantOffsetOptional groupListOptional "
    "splitItem=0 groupType=0 groupListType=0 actType=0 tuningConfigOptional",
    "out activationFeatureOutOptional dynQuantScaleOutOptional",
)
LISTS = {
    "aclnnWeightQuantPreprocess": (
        "weight weightScale weightOffsetOptional biasOptional xDtype xScaleDtype=undefined "
        "kGroupSize=0",
        "outWeight outWeightScale outWeightOffsetOptional outBiasOptional",
    ),
    "aclnnQuantMatmulV5": _MATMUL,
    "aclnnQuantMatmulWeightNz": _MATMUL,
    "aclnnNpuFormatCast": ("srcTensor", "dstTensor"),
    "aclnnInplaceCopy": ("selfRef src", ""),
    "aclnnWeightQuantBatchMatmulV2": _A16,
    "aclnnWeightQuantBatchMatmulV3": _A16,
    "aclnnWeightQuantBatchMatmulNz": _A16,
    "aclnnGroupedMatmulV5": _GROUPED,
    "aclnnGroupedMatmulWeightNz": _GROUPED,
    "aclnnCast": ("self", "out"),
}
"""The names in each op's lists of inputs and of outputs, with what an absent one prints as."""


def strides_of(tensor):
    shape = tensor["shape"]
    return tensor.get("strides", [math.prod(shape[at + 1 :]) for at in range(len(shape))])


def dtype_of(tensor):
    return "DT_" + tensor["dtype"].replace("BF16", "BFLOAT16")


def printed(value, address):
    if value is None:
        return "nullptr"
    if isinstance(value, dict):
        format, storage = value.get("format", "ND"), value.get("storage_shape", value["shape"])
        return (
            f"aclTensor(view_shape = {value['shape']}, view_strides = {strides_of(value)}, "
            f"view_offset = {value.get('offset', 0)}, view_format = {format}, "
            f"storage_shape = {storage}, storage_format = {format}, ori_shape = {storage}, "
            f"ori_format = {format}, data_type = {dtype_of(value)}, "
            f"device_ptr = {value.get('address', address):#x})"
        )
    if isinstance(value, str):
        return ARGUMENT_DTYPES.get(value, "Unknown aclDataType")
    return str(int(value)) if isinstance(value, bool) else str(value)


def argument_list(case, names):
    values = []
    for at, entry in enumerate(names.split()):
        name, _, absent = entry.partition("=")
        address = 0x120040000000 + (at << 24) + (len(names) << 32)
        value = case.get("attrs", {}).get(name, case["tensors"].get(name))
        if isinstance(value, list) and name in case["tensors"]:
            text = ", ".join(printed(each, address + (n << 12)) for n, each in enumerate(value))
        else:
            text = absent if value is None and absent else printed(value, address)
        values.append(f"{name}: {text}")
    return ", ".join(values)


class Thread:
    """Each method returns lines, so that a test can cut, mix and join them."""

    def __init__(self, pid=100, tid=None, piece=PIECE):
        self.pid, self.tid, self.piece, self.calls = pid, tid or pid, piece, 0

    def line(self, text, tag=None, level="INFO", errno=None, part="NNOP", second=20):
        errno = "" if errno is None else f"errno[{errno}] "
        name = "" if tag is None else f"OpName:[{tag}] "
        return (
            f"[{level}] OP({self.pid},python3):2026-09-21-14:13:{second}.123.456 "
            f"[file.cpp:1][{part}][Function][{self.tid}] {errno}{name}{text}\n"
        )

    def pieces(self, text, tag):
        starts = range(0, len(text), self.piece)
        parts = (text[at : at + self.piece] for at in starts)
        return [self.line(f"Entering function params: {part}.", tag) for part in parts]

    def tag(self, op):
        self.calls += 1
        return f"{op}_{self.calls - 1}"

    def errors(self, op, tag, sentence):
        """As a refusal ends. The reason has no tag."""
        phase = f"{op}GetWorkspaceSize"
        release = f"When {phase} do success, ReleaseTo(executor) should be called before return."
        return [
            self.line(sentence, phase, "ERROR", part="OPS_BASE"),
            self.line("check ret == ACLNN_SUCCESS failed.", tag, "ERROR", 561000),
            self.line(release, tag, "ERROR", 561102),
        ]

    def step(self, name, text, tag):
        tag = f"{tag}_{name}"
        return [
            self.line(f"Entering function {name}.", tag),
            *self.pieces(text, tag),
            self.line("Entering function end. 0", tag),
            self.line(f"Leaving function {name}", tag),
        ]

    def call(self, case, error=None, steps=()):
        """The first phase of a call. `steps` are pairs of an inner step's name and its list."""
        op, tag = case["op"], self.tag(case["op"])
        inputs, outputs = (argument_list(case, names) for names in LISTS[op])
        return [
            self.line("aic num: 36, aiv num: 72, deterministic level: 0", tag),
            self.line(f"Entering function {op}GetWorkspaceSize.", tag),
            *self.pieces(inputs, tag),
            self.line("Entering function in params end. 0", tag),
            *self.pieces(outputs, tag),
            self.line("Entering function out params end. 0", tag),
            *(line for name, text in steps for line in self.step(name, text, tag)),
            *(self.errors(op, tag, error) if error else ()),
            self.line(f"Leaving function {op}GetWorkspaceSize", tag),
        ]

    def generated(self, kernel, inputs, attributes, outputs):
        """A call of a generated entry, which has no lists."""

        def tensor(each):
            if each is None:
                return "addr=nullptr."
            shape, strides = (str(s).replace(" ", "") for s in (each["shape"], strides_of(each)))
            return (
                f"dtype={dtype_of(each)}, format={each.get('format', 'ND')}, placement=0, "
                f"addr=0x1200, shape={shape}, strides={strides}, offset={each.get('offset', 0)}."
            )

        def attribute(value):
            kind = "String" if isinstance(value, str) else "Int"
            return f"dtype={kind}, value={value}, attrLen=8, addr=0x7f00."

        tag = self.tag(kernel)
        groups = {
            "Input": map(tensor, inputs),
            "Attr": map(attribute, attributes),
            "Output": map(tensor, outputs),
        }
        return [
            self.line(f"[DFX] Add{kind}[{at}] {text}", tag)
            for kind, texts in groups.items()
            for at, text in enumerate(texts)
        ]

    def exception(self, op, status, sentence):
        return [
            f"RuntimeError: f:Op.cpp:335 NPU function error: call {op} failed, "
            f"error code is {status}\n",
            f"[ERROR] 2026-09-21-14:13:20 (PID:{self.pid}, Device:0, RankID:-1) "
            "ERR00100 PTA call acl api failed.\n",
            f"[PID: {self.pid}] 2026-09-21-14:13:20.123.999 AclNN_Parameter_Error(EZ1001): "
            f"{sentence}\n",
        ]


def mx_matmul(m=16, k=128, n=64, **tensors):
    """An MX A8W4 call that aclnnQuantMatmulV5 accepts."""
    given = {
        "x1": {"dtype": "FLOAT8_E4M3FN", "shape": [m, k]},
        "x2": {"dtype": "FLOAT4_E2M1", "shape": [n, k]},
        "x1Scale": {"dtype": "FLOAT8_E8M0", "shape": [m, k // 64, 2]},
        "x2Scale": {"dtype": "FLOAT8_E8M0", "shape": [n, k // 64, 2]},
        "out": {"dtype": "BF16", "shape": [m, n]},
    }
    attrs = {"transposeX2": True, "groupSize": 32}
    return {"op": "aclnnQuantMatmulV5", "tensors": given | tensors, "attrs": attrs}
