"""Calls that upstream accepts, and for which it writes bytes that nobody wants."""

from davsim import Descriptor, Finding, nz_storage_shape

from .request import NAME, SCALE, WEIGHT, Request, Role

Quirks = tuple[Finding, ...]

MEANINGS = {
    "packed-dim-odd": "an odd packed dim loses the last elements, or shears the rows",
    "half-byte-offset": "an odd 4-bit offset is rounded down",
    "strides-ignored": "a dense block is moved, whatever the strides",
    "strided-source-offset": "a strided source with an offset is read as row-major",
    "whole-storage-copy": "the whole storage is copied, and not only the view",
    "gmm-group-count": "outWeight's storage has another number of experts than weight",
    "offset-dropped": "the offset's output is validated and never written",
}


def _when(condition: object, rule: str, message: str, hint: str) -> Quirks:
    return (Finding(NAME, rule, message, hint, hazard=True),) if condition else ()


def _moving_strides(tensor: Descriptor, start: int = 0) -> list[int]:
    """The strides of the dims from `start` on, without those of size 1."""
    dims = zip(tensor.shape[start:], tensor.strides[start:], strict=True)
    return [stride for size, stride in dims if size != 1]


def of_dense_copy(request: Request, role: Role) -> Quirks:
    x, y = request[role.source], request[role.target]
    return _when(
        _moving_strides(x) != _moving_strides(y) or not x.permuted_dense,
        "strides-ignored",
        f"{role.source} (strides {list(x.strides)}) is moved as one dense block, so "
        f"{role.target} (strides {list(y.strides)}) shows other values",
        "give both the same strides, with no gaps",
    )


def of_packed_copy(request: Request) -> Quirks:
    axis, size = request.packed_dim
    copied = request.weight.numel // size * (size // 2)
    return _when(
        size % 2,
        "packed-dim-odd",
        f"{axis} = {size} is odd, so only {copied} of weight's "
        f"{request.weight.dtype.nbytes(request.weight.numel)} bytes are copied",
        f"pad {axis} to {size + 1}",
    ) + of_dense_copy(request, WEIGHT)


def _is_padded_fractal(tensor: Descriptor) -> bool:
    """Whether all that the storage holds beyond the view is the padding of its fractals."""
    if not tensor.format.is_nz or tensor.rank < 2:
        return False
    c0 = tensor.format.c0(tensor.dtype)
    needed = (nz_storage_shape(tensor.shape, c0), nz_storage_shape(tensor.T.shape, c0))
    return tensor.storage_shape in needed


def of_plain_copy(request: Request, role: Role) -> Quirks:
    x = request[role.source]
    return _when(
        x.contiguous and x.storage_numel > x.numel and not _is_padded_fractal(x),
        "whole-storage-copy",
        f"all {x.storage_numel} elements of {role.source}'s storage are copied, not the view's "
        f"{x.numel}, so {role.target} is overwritten outside its view",
        "make the storage as large as the view",
    ) + _when(
        not x.contiguous and x.offset,
        "strided-source-offset",
        f"{role.source} has offset {x.offset}, so its strides {list(x.strides)} are replaced by "
        "row-major ones and the elements land in the wrong places",
        f"make {role.source} contiguous, or move the offset into its address",
    )


def of_fractal(request: Request, dense: Descriptor, axis: str) -> Quirks:
    """Find the quirks of a conversion to NZ. `axis` is the dim of C0, the last of `dense`."""
    weight, out, columns = request.weight, request.out_weight, dense.shape[-1]
    grouped, is_packed = weight.rank == 3, weight.dtype.bits == 4
    in_memory_order = weight if axis == "N" else weight.T
    return (
        *_when(
            _moving_strides(in_memory_order, -2) != _moving_strides(dense, -2),
            "strides-ignored",
            f"weight has strides {list(weight.strides)}, and is read as dense along {axis}",
            f"store it densely, with a stride of 1 along {axis}",
        ),
        *_when(
            is_packed and columns % 2,
            "packed-dim-odd",
            f"{axis} = {columns} is odd, so rows are read {columns // 2} bytes apart and scrambled",
            f"pad {axis} to {columns + 1}",
        ),
        *_when(
            is_packed and (weight.offset % 2 or out.offset % 2),
            "half-byte-offset",
            f"the offsets of weight and outWeight are {weight.offset} and {out.offset}, and an "
            "odd one is rounded down",
            "use even offsets",
        ),
        *_when(
            grouped and weight.strides[0] != request.k * request.n,
            "strides-ignored",
            f"weight's experts are {weight.strides[0]} elements apart, and are read as if "
            f"{request.k * request.n} apart",
            "make the experts adjacent",
        ),
        *_when(
            grouped and out.storage_shape[0] != weight.shape[0],
            "gmm-group-count",
            f"outWeight's storage holds {out.storage_shape[0]} experts, and {weight.shape[0]} "
            "are written",
            f"make its first storage dim {weight.shape[0]}",
        ),
    )


def of_mx_scale(request: Request) -> Quirks:
    assumed = (2, 2 * request.scale.shape[0], 1)
    return _when(
        request.scale.strides != assumed,
        "strides-ignored",
        f"{SCALE.source} has strides {list(request.scale.strides)}, and is read as if they were "
        f"{list(assumed)}",
        "store it densely as [N, ceil(K/64), 2]",
    )


def of_dropping(role: Role) -> Quirks:
    message = f"this flow validates {role.target} and never writes it"
    return _when(True, f"{role.id}-dropped", message, f"pass no {role.id}")
