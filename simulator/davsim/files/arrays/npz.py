"""NumPy's .npz: a zip of .npy files, stored or compressed."""

import zipfile

from davsim.model import InputError, listed

from ..record import StoredTensor, TensorFile
from ..source import Source
from . import npy, zips


def recognises(source: Source) -> bool:
    first = zips.first_name(source)
    is_another_type = first.endswith(b".pkl") or source.head.startswith(npy.MAGIC)
    return first.endswith(b".npy") or (source.path.suffix == ".npz" and not is_another_type)


def read(source: Source) -> TensorFile:
    tensors, not_numbers, not_arrays = [], [], []
    with zips.opened(source.path, "this .npz file") as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if member.filename.endswith(".npy"):
                tensor = _array(source, archive, member, name)
                if tensor is None:
                    not_numbers.append(name)
                else:
                    tensors.append(tensor)
            elif not name.endswith("/"):
                not_arrays.append(name)
    warning = f"arrays of objects, text or records are passed over: {listed(not_numbers)}"
    damage = f"only its .npy members are read; unpack it to use {listed(not_arrays)}"
    return TensorFile(
        path=source.path,
        kind="npz",
        tensors=tuple(tensors),
        warnings=(warning,) if not_numbers else (),
        damage=damage if not_arrays else None,
    )


def _array(
    source: Source, archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str
) -> StoredTensor | None:
    load = zips.loader(source, member)
    with archive.open(member) as file:
        head = file.read(npy.MAX_DATA_START)
    if len(head) < min(member.file_size, npy.MAX_DATA_START):
        raise InputError(f"{member.filename} is shorter than the zip says")
    try:
        array = npy.parse_header(Source(source.path, member.file_size, head))
    except InputError as error:
        raise InputError(f"{member.filename}: {error}") from None
    return None if array is None else array.tensor(name, source.path, load)
