"""A cast, from its dump: the call rewrites the ND side's storage shape to the view's."""

from dataclasses import replace

from davsim import CannotRebuild, Evidence, Rebuilt
from davsim_ops.trans_data import rebuild_conversion

STORAGE_MISLABELLED = "nz-storage-mislabelled"


def rebuild(evidence: Evidence, source: str, target: str) -> Rebuilt:
    """Rebuild a cast from its dump. `source` and `target` are the op's parameter names."""
    rebuilt = rebuild_conversion(evidence, source, target)
    src, dst = rebuilt.tensors[source], rebuilt.tensors[target]
    if dst.format.is_nz and not src.format.private:
        written = src.as_dense().as_nz(dst.format).storage_shape
        if dst.storage_shape != written:  # Upstream accepts that, so no kernel is at fault.
            raise CannotRebuild(
                f"{target} has the storage {list(dst.storage_shape)}, and {list(written)} is "
                f"written: that is the quirk {STORAGE_MISLABELLED}, or else a wrong header"
            )
    if dst.format.private:
        return rebuilt
    if f"{target}.strides" in evidence.given:
        view = evidence.describe(evidence.outputs[0], target)
        return replace(rebuilt, tensors={source: src.replace(shape=view.shape), target: view})
    if len({kernel.name for kernel in evidence.kernels}) > 1:
        raise CannotRebuild(
            f"a copy follows the conversion, so {target} has strides that a dump lacks; add "
            f"--given {target}.shape=... --given {target}.strides=..."
        )
    evidence.assumptions.append(f"{target} is contiguous")
    return rebuilt
