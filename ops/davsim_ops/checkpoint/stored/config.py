"""The facts of config.json that decide how a model is sharded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from davsim_ops.weight_quant_preprocess.tools.schemes import section

Json = Mapping[str, Any]

_LANGUAGE_MODEL = ("text_config", "llm_config", "language_config", "thinker_config")
_TOWERS = {
    "vision_config": re.compile(r"(^|\.)(visual|vision|vit)[._]"),
    "audio_config": re.compile(r"(^|\.)audio[._]"),
}
_WHOLE_NUMBER = re.compile(r"([1-9][0-9]{0,8})(\.0)?")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv", "kv_n_heads")
_HIDDEN = ("hidden_size", "n_embd", "d_model", "dim")
_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts")


class Heads(NamedTuple):
    query: int
    kv: int
    output_groups: int = 1
    """DeepSeek-V4 projects its heads in groups, and a rank takes whole ones."""


@dataclass(frozen=True)
class Config:
    model_type: str = ""
    heads: Heads | None = None
    """Of the language model."""
    tower_heads: tuple[Heads | None, ...] = (None,) * len(_TOWERS)
    hidden: int | None = None
    experts: int | None = None

    @classmethod
    def of(cls, config: Json) -> "Config":
        text = config
        while section(text, *_LANGUAGE_MODEL):
            text = section(text, *_LANGUAGE_MODEL)
        return cls(
            model_type=str(text.get("model_type") or config.get("model_type") or ""),
            heads=_heads(text) or _heads(config),
            tower_heads=tuple(_heads(section(config, tower)) for tower in _TOWERS),
            hidden=_count(text, *_HIDDEN),
            experts=_count(text, *_EXPERTS),
        )

    def heads_of(self, name: str) -> Heads | None:
        """The heads of the part of the model that a tensor belongs to."""
        for pattern, heads in zip(_TOWERS.values(), self.tower_heads, strict=True):
            if pattern.search(name):
                return heads
        return self.heads


def _count(config: Json, *keys: str) -> int | None:
    """The first positive whole number under one of the keys. 28.0 and "28" count too."""
    for key in keys:
        digits = _WHOLE_NUMBER.fullmatch(str(config.get(key)))
        if digits:
            return int(digits[1])
    return None


def _heads(config: Json) -> Heads | None:
    query = _count(config, *_HEADS)
    if query is None:
        return None
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv: int | None = 1  # Falcon-7B, whatever its other keys say.
    elif config.get("multi_query_attention"):
        kv = _count(config, "multi_query_group_num")
    else:
        kv = _count(config, *_KV_HEADS) or _count(section(config, "attn_config"), *_KV_HEADS)
    return Heads(query, kv or query, _count(config, "o_groups") or 1)
