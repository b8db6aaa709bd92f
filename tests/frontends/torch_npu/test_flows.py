"""torch_npu has its own table of flows. It must not keep a call from any entry of the registry."""

from dataclasses import replace
from itertools import product

import pytest

from davsim import DType
from davsim_ops.weight_quant_preprocess import REGISTRY, judges

torch = pytest.importorskip("torch")
from davsim_ops.frontends.torch_npu.npu_ops.preprocess import _FLOWS  # noqa: E402

ENTRIES = [entry for entries in REGISTRY.values() for entry in entries]
DTYPES = (judges.X_DTYPE, judges.WEIGHT_DTYPE, judges.SCALE_DTYPE, judges.X_SCALE_DTYPE)
SCALE_SHAPES = {judges.PER_TENSOR: (1,), judges.PER_CHANNEL: (8,)}


def calls_without_a_row(entry):
    """The dtypes of each call that the entry takes and that torch_npu would refuse."""
    rank = next(int(each.needed) for each in entry.judge if each.subject == "weight's rank")
    weight = torch.empty((8,) * rank)
    if judges.TRANSPOSED in entry.judge:
        weight = weight.mT
    scale = torch.empty(next((SCALE_SHAPES[c] for c in entry.judge if c in SCALE_SHAPES), (2, 8)))
    allowed = [judges.dtypes_of(entry.judge, subject) or (DType.FLOAT,) for subject in DTYPES]
    return [
        dtypes
        for dtypes in product(*allowed)
        if all(flow.misses(dtypes, weight, scale) for flow in _FLOWS)
    ]


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.flow.name)
def test_every_entry_has_a_row(entry):
    assert calls_without_a_row(entry) == []


@pytest.mark.parametrize(
    "judge",
    [
        judges.make_judge((DType.INT8,), (DType.INT8,), (DType.BF16,), judges.PER_CHANNEL),
        judges.make_judge((DType.BF16,), (DType.HIFLOAT8,), (DType.BF16,), judges.PER_GROUP),
        judges.make_judge((DType.BF16,), (DType.INT8,), (DType.BF16,), judges.PER_GROUP, rank=3),
    ],
    ids=["dtypes", "scale", "rank"],
)
def test_an_entry_without_a_row_is_noticed(judge):
    assert calls_without_a_row(replace(ENTRIES[0], judge=judge))
