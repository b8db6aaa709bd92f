"""The header of a CANN dump: its protobuf schema, built at run time, and its code tables."""

from functools import cache
from typing import Any

from davsim.model import DType

from ..record import Role

VERSION = b"2.0"
SYNTHETIC = b"synthetic: written by davsim, not by a device"
"""The `dfx_message` of a file that davsim wrote."""

_NUMBERED_APART = "UNDEFINED FLOAT FLOAT16 INT8 UINT8 INT16 UINT16 INT32 INT64 UINT32 UINT64 BOOL"
DTYPE_CODES = {
    **{dtype: dtype.number for dtype in DType},
    **{dtype: dtype.number - 1 for dtype in DType if dtype.number > DType.BF16.number},
    **{DType[name]: code for code, name in enumerate(_NUMBERED_APART.split())},
    DType.DOUBLE: 12,
}
"""A dump's dtype numbers are not ACL's: they differ up to DOUBLE, and are one less after BF16."""
DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items() if code}

ARGUMENT_ROLES: dict[int, tuple[Role, str]] = {
    1: ("tensor", "tensor"),
    2: ("input", "input"),
    3: ("output", "output"),
    4: ("workspace", "workspace"),
    5: ("other", "log"),
    6: ("other", "communication"),
    7: ("tiling", "tiling"),
    10: ("other", "overflow"),
    11: ("other", "sync"),
    12: ("other", "output_shape"),
    101: ("other", "arguments"),
    102: ("other", "stack"),
    103: ("other", "code"),
    104: ("other", "simt_stack"),
}
"""What a kernel's argument or a GM region is, by its code: the role, and the word for it."""

# The fields that we use, as `name number type`. Text is read as bytes, so that no name can fail.
_MESSAGES = {
    "Shape": "dim 1 int64*",
    "OpInput": "data_type 1 int32, format 2 int32, shape 3 Shape, size 5 uint64, "
    "original_shape 6 Shape, sub_format 7 int32, address 8 uint64, arg_index 10 uint32, "
    "input_type 11 uint32",
    "OpOutput": "data_type 1 int32, format 2 int32, shape 3 Shape, size 6 uint64, "
    "original_shape 7 Shape, sub_format 8 int32, address 9 uint64, arg_index 12 uint32",
    "OpBuffer": "size 3 uint64",
    "Workspace": "size 3 uint64, arg_index 4 uint32",
    "DumpData": "version 1 bytes, dump_time 2 uint64, output 3 OpOutput*, input 4 OpInput*, "
    "buffer 5 OpBuffer*, op_name 6 bytes, space 8 Workspace*, dfx_message 9 bytes",
}


def argument_role(code: int) -> tuple[Role, str]:
    """The role and the word for a code, known or not."""
    return ARGUMENT_ROLES.get(code, ("other", f"role_{code}"))


@cache
def dump_data() -> Any:
    """The message class of the header."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    Field = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="dump_data.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = schema.message_type.add(name=message_name)
        for name, number, spelled in map(str.split, fields.split(",")):
            kind = spelled.rstrip("*")
            field = message.field.add(name=name, number=int(number))
            field.label = Field.LABEL_OPTIONAL if kind == spelled else Field.LABEL_REPEATED
            if kind in _MESSAGES:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = Field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("DumpData"))
