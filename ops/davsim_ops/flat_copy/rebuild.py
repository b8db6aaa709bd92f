"""A TensorMove, from a dump of it."""

from dataclasses import replace

from davsim import DType, Evidence, Rebuilt, StoredTensor


def rebuild(evidence: Evidence) -> Rebuilt:
    """Rebuild a TensorMove. Only its size matters, so a missing shape is taken as flat."""

    def flat(stored: StoredTensor) -> StoredTensor:
        if stored.shape is not None or stored.dtype is not None:
            return stored
        return replace(stored, dtype=DType.UINT8, shape=(stored.size,))

    inputs, outputs = (tuple(map(flat, side)) for side in (evidence.inputs, evidence.outputs))
    return replace(evidence, inputs=inputs, outputs=outputs).in_order(
        ["src"], ["dst"], moves_bytes=True
    )
