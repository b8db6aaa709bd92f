"""What the JSON files beside a model say about its quantisation. The bytes alone cannot say it."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from davsim import DType, InputError, StoredTensor, read_text

CONFIG = "config.json"
_DESCRIPTIONS = "quant_model_description*.json"
_INTEGER_LABEL = re.compile(r"W(4|8)A\d+(?!.*(FP|HIF|NF))")
_INTEGER_METHODS = ("gptq", "awq", "auto-round", "hqq", "gptq_marlin", "awq_marlin")
_INTEGER_FORMATS = ("pack-quantized", "int-quantized")
_INTEGER_WRITERS = {"weight_packed": "compressed-tensors", "qweight": "GPTQ or AWQ"}


def read_json(path: Path) -> Mapping[str, Any]:
    """Read a JSON object. A file that does not exist gives an empty one."""
    if not path.is_file():
        return {}
    try:
        found = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{path} holds no JSON object")
    return found


def section(config: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    """The first JSON object that is under one of the keys, or an empty one."""
    for key in keys:
        if isinstance(config.get(key), dict):
            return dict(config[key])
    return {}


def description_files(folder: Path, weight_files: Iterable[Path]) -> list[Path]:
    """The descriptions that msmodelslim wrote for these files of a folder.

    Its MindIE saver puts the scheme into the names of both the weights and their description.
    """
    found = sorted(folder.glob(_DESCRIPTIONS))
    stems = [path.stem.partition("-")[0] for path in weight_files]  # Without a shard's number.
    own = {stem.replace("_weight", "_description", 1) for stem in stems}
    return [path for path in found if path.stem in own] or found


@dataclass(frozen=True)
class Schemes:
    """The quantisation that a model declares, for each tensor or for all."""

    labels: Mapping[str, Any] = field(default_factory=dict)
    """From msmodelslim's description."""
    quantization: Mapping[str, Any] = field(default_factory=dict)
    """The `quantization_config` of config.json."""

    @classmethod
    def of(cls, config: Mapping[str, Any], *descriptions: Mapping[str, Any]) -> "Schemes":
        keys = ("quantization_config", "compression_config")
        quantization = section(config, *keys) or section(section(config, "text_config"), *keys)
        labels = dict(quantization)  # Some models keep the description there.
        for description in descriptions:
            labels.update(description)
        return cls(labels, quantization)

    def label_of(self, name: str) -> str | None:
        """A tensor's label in the description, such as W4A8_MXFP or FLOAT."""
        label = self.labels.get(name)
        return label.upper()[:40] if isinstance(label, str) else None

    def quantised_label(self, name: str) -> str | None:
        """The label of a quantised tensor: its own, or else that of the whole model."""
        return self.label_of(name) or self._model_label

    @cached_property
    def _model_label(self) -> str | None:
        return self.label_of("model_quant_type")

    @cached_property
    def method(self) -> str:
        return self._word("quant_method")

    @cached_property
    def format(self) -> str:
        return self._word("format") or self._word("quant_algo")

    @cached_property
    def name(self) -> str:
        """The scheme of config.json, for messages. It is empty if there is none."""
        return f"{self.method} {self.format}".strip()

    @cached_property
    def has_fp4_activations(self) -> bool:
        """Whether a group of compressed-tensors quantises the activations to 4 bits too."""
        groups = section(self.quantization, "config_groups")
        inputs = [section(section(groups, name), "input_activations") for name in groups]
        return any(each.get("num_bits") == 4 for each in inputs)

    def integer_scheme(self, name: str) -> str | None:
        """The declared scheme of a quantised tensor, if its codes are integers."""
        label = self.quantised_label(name)
        if label:
            match = _INTEGER_LABEL.match(label)
            return f"{label} (INT{match[1]})" if match else None
        if self.method in _INTEGER_METHODS or self.format in _INTEGER_FORMATS:
            return f"{self.name} (integers)"
        return None

    def _word(self, key: str) -> str:
        return str(self.quantization.get(key) or "").lower()[:40]


def integer_claim(stored: StoredTensor) -> str | None:
    """Say what shows that a tensor's codes are integers, if anything does."""
    if stored.dtype is DType.INT4:
        return "its file gives it the dtype INT4"
    if stored.path.suffix != ".safetensors":
        return None
    folder = stored.path.parent
    files = (folder / CONFIG, *description_files(folder, [stored.path]))
    scheme = Schemes.of(*map(read_json, files)).integer_scheme(stored.name)
    if scheme:
        return f"its model declares it as {scheme}"
    for suffix, writer in _INTEGER_WRITERS.items():
        if stored.dtype is DType.INT32 and stored.name.endswith(suffix):
            return f"INT32 words named {suffix} are how {writer} stores integers"
    return None
