"""Whole models: checks every weight of a safetensors checkpoint, and preprocesses them."""

from .job import checkpoint
from .output.manifest import Manifest, ManifestCall, ManifestTensor, ManifestWeight, read_manifest
from .output.saved import LoadedWeight, load_weight
from .results import CheckpointResult, WeightResult
from .settings import Settings
from .stored.weights import LeftOut

__all__ = [
    "CheckpointResult",
    "LeftOut",
    "LoadedWeight",
    "Manifest",
    "ManifestCall",
    "ManifestTensor",
    "ManifestWeight",
    "Settings",
    "WeightResult",
    "checkpoint",
    "load_weight",
    "read_manifest",
]
