"""The bytes of an operator dump, as a device's writer lays them out."""

from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

from davsim.model import Bytes, Descriptor, Shape

from .schema import DTYPE_CODES, SYNTHETIC, VERSION, dump_data


class Payload(NamedTuple):
    """One tensor to write into a dump file."""

    descriptor: Descriptor
    original_shape: Shape
    address: int
    data: Bytes


def write_dump(
    file: BinaryIO, op_name: str, time: int, side: str, payloads: Sequence[Payload]
) -> None:
    """A file of one `side`, "input" or "output", marked as synthetic."""
    header = dump_data()(
        version=VERSION, dump_time=time, op_name=op_name.encode(), dfx_message=SYNTHETIC
    )
    for tensor, original_shape, address, data in payloads:
        getattr(header, side).add(
            data_type=DTYPE_CODES[tensor.dtype],
            format=tensor.format.number,
            shape={"dim": tensor.storage_shape},
            original_shape={"dim": original_shape},
            size=data.size,
            address=address,
        )
    encoded = header.SerializeToString()
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for payload in payloads:
        file.write(payload.data.data)
