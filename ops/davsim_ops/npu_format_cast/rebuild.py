"""A cast, from its dump: the call rewrites the ND side's storage shape to the view's."""

from davsim import Evidence, Rebuilt
from davsim_ops.trans_data import rebuild_conversion


def rebuild(evidence: Evidence, source: str, target: str) -> Rebuilt:
    rebuilt = rebuild_conversion(evidence, source, target)
    if not rebuilt.tensors[target].format.private and f"{target}.strides" not in evidence.given:
        evidence.assumptions.append(f"{target} is contiguous")
    return rebuilt
