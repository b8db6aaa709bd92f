"""The base of kernels whose L0 dump shows views, and not storages."""

from dataclasses import dataclass

from davsim import Kernel, Operand


@dataclass(frozen=True, kw_only=True)
class DenseKernel(Kernel):
    """A kernel whose L0 dump shows each operand as a dense tensor with the shape of its view."""

    @property
    def dumped_inputs(self) -> tuple[Operand, ...]:
        return tuple(each.as_dense() for each in self.inputs)

    @property
    def dumped_output(self) -> Operand:
        return self.output.as_dense()
