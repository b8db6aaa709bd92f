"""Bit comparison of tensors, and the fault kinds that explain a mismatch."""

from .digests import compare_digest
from .expected import Content, Expected, Writers
from .results import Difference, Finding, TensorComparison, Verdict, not_compared, overall
from .tensor import compare_tensor
from .tolerance import within_one_ulp

__all__ = [
    "Content",
    "Difference",
    "Expected",
    "Finding",
    "TensorComparison",
    "Verdict",
    "Writers",
    "compare_digest",
    "compare_tensor",
    "not_compared",
    "overall",
    "within_one_ulp",
]
