"""Bit comparison of tensors, and the fault kinds that explain a mismatch."""

from .expected import Content, Expected, Writers
from .picture import MOST_PICTURES
from .reading import labels_agree
from .results import (
    Block,
    Diagnosis,
    Difference,
    Grid,
    Picture,
    TensorComparison,
    Verdict,
    not_compared,
    overall,
)
from .tensor import compare_tensor, compare_traced
from .tolerance import within_one_ulp

__all__ = [
    "MOST_PICTURES",
    "Block",
    "Content",
    "Diagnosis",
    "Difference",
    "Expected",
    "Grid",
    "Picture",
    "TensorComparison",
    "Verdict",
    "Writers",
    "compare_tensor",
    "compare_traced",
    "labels_agree",
    "not_compared",
    "overall",
    "within_one_ulp",
]
