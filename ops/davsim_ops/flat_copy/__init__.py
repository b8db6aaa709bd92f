"""The two flat copies: an asynchronous memcpy, and the TensorMove kernel."""

from .kernel import TENSOR_MOVE, Memcpy, plan_tensor_move

__all__ = ["TENSOR_MOVE", "Memcpy", "plan_tensor_move"]
