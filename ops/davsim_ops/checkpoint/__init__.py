"""Whole models: checks every weight of a safetensors checkpoint, and preprocesses them."""

from .families import LeftOut
from .job import checkpoint
from .manifest import Manifest, ManifestCall, ManifestTensor, ManifestWeight, read_manifest
from .results import CheckpointResult, WeightResult
from .settings import Settings

__all__ = [
    "CheckpointResult",
    "LeftOut",
    "Manifest",
    "ManifestCall",
    "ManifestTensor",
    "ManifestWeight",
    "Settings",
    "WeightResult",
    "checkpoint",
    "read_manifest",
]
