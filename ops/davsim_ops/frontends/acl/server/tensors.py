"""The aclTensors and lists of a program. As upstream, nothing is checked until an op gets one."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from davsim import PARAM_INVALID, PARAM_NULLPTR, Descriptor, DType, InputError, row_major

from .diagnostics import Failure, Handlers, null_argument
from .streams import new_handle

_UNLISTED_SIZE = 8
_SUB_BYTE_WITH_A_SIZE = (DType.INT4, DType.UINT1)
_Object = TypeVar("_Object")


@dataclass(eq=False)
class AclTensor:
    shape: Sequence[int]
    dtype: int
    strides: Sequence[int]
    offset: int
    format: int
    storage_shape: Sequence[int]
    data: int
    destroyed: bool = False
    turned_by: str | None = None
    """The function that transposed this descriptor, after which it no longer fits that call."""

    def descriptor(self, name: str) -> Descriptor:
        try:
            return Descriptor.of(
                self.dtype, self.shape, self.strides, self.offset, self.format, self.storage_shape
            )
        except InputError as error:
            raise Failure(PARAM_INVALID, "tensor-invalid", f"{name}: {error}") from None

    def rewrite(self, new: Descriptor, function: str) -> None:
        was_transposed = tuple(self.strides[-2:-1]) == (1,)
        if was_transposed and new.strides[-2:-1] != (1,):
            self.turned_by = function
        self.shape, self.strides, self.storage_shape = new.shape, new.strides, new.storage_shape
        self.dtype, self.format, self.offset = new.dtype.number, new.format.number, new.offset


class Handles(Generic[_Object]):
    """The live objects of one C type, by the handles that the program holds."""

    def __init__(self, c_name: str, noun: str) -> None:
        self._c_name, self._noun = c_name, noun
        self._live: dict[int, _Object] = {}

    def add(self, value: _Object) -> int:
        handle = new_handle()
        self._live[handle] = value
        return handle

    def get(self, handle: int, name: str | None = None) -> _Object:
        """Look an object up. `name` is what a message calls the argument."""
        noun, name = self._noun, name or self._noun
        if not handle:
            raise null_argument(name, PARAM_NULLPTR)
        if handle not in self._live:
            cause = f"{name} was destroyed, or aclCreate{self._c_name} never made it"
            raise Failure(PARAM_INVALID, f"stale-{noun}", f"stale {noun}: {cause}")
        return self._live[handle]

    def remove(self, handle: int) -> _Object:
        value = self.get(handle)
        del self._live[handle]
        return value


class Lists(Handles[list[int]]):
    """The lists of one C type. Each holds numbers: values, or the handles of tensors."""

    def __init__(self, c_name: str, destroy_item: Callable[[int], None] | None = None) -> None:
        super().__init__(c_name, "list")
        self._destroy_item = destroy_item

    def handlers(self) -> Handlers:
        return {
            f"aclCreate{self._c_name}": self._create,
            f"aclDestroy{self._c_name}": self._destroy,
            f"aclGet{self._c_name}Size": lambda handle: len(self.get(handle)),
        }

    def _create(self, items: list[int] | None) -> int:
        return self.add(items or [])

    def _destroy(self, handle: int) -> None:
        items = self.remove(handle)
        if self._destroy_item:
            for item in filter(None, items):
                self._destroy_item(item)


class Tensors(Handles[AclTensor]):
    """The aclTensors of a program, with its lists."""

    def __init__(self) -> None:
        super().__init__("Tensor", "tensor")
        self.tensor_lists = Lists("TensorList", self._destroy)
        self.int_arrays = Lists("IntArray")

    def handlers(self) -> Handlers:
        return {
            "aclCreateTensor": self._create,
            "aclDestroyTensor": self._destroy,
            "aclGetViewShape": self._getter("shape"),
            "aclGetStorageShape": self._getter("storage_shape"),
            "aclGetViewStrides": self._getter("strides"),
            "aclGetViewOffset": self._getter("offset"),
            "aclGetFormat": self._getter("format"),
            "aclGetDataType": self._getter("dtype"),
            "aclGetRawTensorAddr": self._getter("data"),
            "aclSetRawTensorAddr": self._set_address,
            "aclDataTypeSize": _dtype_size,
            **self.tensor_lists.handlers(),
            **self.int_arrays.handlers(),
        }

    def _create(
        self,
        shape: list[int] | None,
        dtype: int,
        strides: list[int] | None,
        offset: int,
        format: int,
        storage_shape: list[int] | None,
        data: int,
    ) -> int:
        view = tuple(shape or ())
        # Sizes that overflow are refused later, by the op; until then they wrap as in C.
        steps = strides or [(step + 2**63) % 2**64 - 2**63 for step in row_major(view)]
        storage = storage_shape or ()
        return self.add(AclTensor(view, dtype, steps, offset, format, storage, data))

    def _destroy(self, handle: int) -> None:
        self.remove(handle).destroyed = True

    def _getter(self, field: str) -> Callable[[int], int | Sequence[int]]:
        return lambda handle: getattr(self.get(handle), field)

    def _set_address(self, handle: int, data: int) -> None:
        self.get(handle).data = data


def _dtype_size(number: int) -> int:
    """Upstream lists no size for FP4 and FP6, so they get its default."""
    with suppress(InputError):
        dtype = DType.parse(number)
        if dtype.bits % 8 == 0 or dtype in _SUB_BYTE_WITH_A_SIZE:
            return dtype.nbytes(1)
    return _UNLISTED_SIZE
