"""How a server shards and fuses each layer, by the layer's name. A new name is one row."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import Literal, NamedTuple

Split = Literal["k", "n", "none", "experts"]


class Content(Enum):
    """What a layer's N holds, which decides where the ranks may cut it."""

    PLAIN = auto()
    HEADS = auto()
    """Attention heads, along the axis that is split. The ranks must divide their count."""
    KV_HEADS = auto()
    """Key or value heads. Ranks share one where there are too few."""
    QKV = auto()
    """All query heads, then all key heads, then all value heads."""
    QKV_BY_GROUP = auto()
    """For each key head in turn: its query heads, itself, and its value head."""
    GATE_UP = auto()
    """The gate rows, then the up rows."""
    GATE_UP_BY_ROW = auto()
    """Gate and up rows in turn."""
    VOCABULARY = auto()


ATTENTION = (Content.HEADS, Content.KV_HEADS, Content.QKV, Content.QKV_BY_GROUP)


class Layer(NamedTuple):
    split: Split
    content: Content = Content.PLAIN
    fused: str | None = None
    """The matrix that a server joins it into."""
    place: int = 0
    """Its place in that matrix."""


ASSUMED = Layer("n")
"""For a name that the table lacks."""
GATE_UP = "gate_up_proj"

_ROWS: dict[str, Layer] = {
    # Attention
    "q_proj": Layer("n", Content.HEADS, "qkv_proj", 0),
    "k_proj": Layer("n", Content.KV_HEADS, "qkv_proj", 1),
    "v_proj": Layer("n", Content.KV_HEADS, "qkv_proj", 2),
    "wq query q q_attn q_b_proj kv_b_proj wq_b wkv_b wo_a": Layer("n", Content.HEADS),
    "wk wv key value k v": Layer("n", Content.KV_HEADS),
    "qkv_proj qkv c_attn W_pack Wqkv": Layer("n", Content.QKV),
    "query_key_value wqkv": Layer("n", Content.QKV_BY_GROUP),
    "o_proj wo_b": Layer("k", Content.HEADS),
    "out_proj wo o dense attn.proj attn.out c_proj": Layer("k"),
    # Latent attention, and what else every rank holds whole
    "q_a_proj": Layer("none", fused="fused_qkv_a_proj", place=0),
    "kv_a_proj_with_mqa": Layer("none", fused="fused_qkv_a_proj", place=1),
    "fused_qkv_a_proj wq_a wkv wkv_a wgate indexer.wq_b indexer.wk weights_proj": Layer("none"),
    "e_proj h_proj eh_proj main_proj pooler.dense project_in project_out": Layer("none"),
    "gate gate.wg router router.layer shared_expert_gate": Layer("none"),
    # Feed-forward layers and experts
    "gate_proj w1": Layer("n", fused=GATE_UP, place=0),
    "up_proj w3": Layer("n", fused=GATE_UP, place=1),
    "gate_up_proj w13 input_linear": Layer("n", Content.GATE_UP),
    "mlp1": Layer("n", Content.GATE_UP_BY_ROW),
    "fc1 linear_fc1 fc_in c_fc dense_h_to_4h intermediate.dense wi wi_0 wi_1": Layer("n"),
    "down_proj w2 mlp2 fc2 linear_fc2 fc_out dense_4h_to_h output_linear": Layer("k"),
    "lm_head embed_out head output output_layer unembedding": Layer("n", Content.VOCABULARY),
}
LAYERS = {name: layer for names, layer in _ROWS.items() for name in names.split()}
"""By the last part of a name, or by its last two."""

GPT_OSS = "gpt_oss"
_EXCEPTIONS: dict[str, dict[str, Layer]] = {
    "chatglm": {"query_key_value": LAYERS["qkv_proj"], "dense_h_to_4h": LAYERS[GATE_UP]},
    "bailing_moe": {"query_key_value": LAYERS["qkv_proj"]},
    "qwen": {"w2": LAYERS["gate_proj"], "w1": LAYERS["up_proj"]},
    GPT_OSS: {GATE_UP: LAYERS["mlp1"]},
}
"""The models that use a name for something else, by their `model_type`."""

_TENSOR_SUFFIX = re.compile(r"([._](weight(_packed)?|qweight|blocks|kernel))+$")
_EXPERT = re.compile(r"(?P<stack>(.*\.)?(local_)?experts)\.(expert_)?(?P<index>\d{1,9})\.")


def path_of(name: str) -> str:
    """A weight's layer: `layers.3.up_proj.weight` is a tensor of `layers.3.up_proj`."""
    return _TENSOR_SUFFIX.sub("", name)


def layer_named(name: str, model_type: str = "") -> Layer | None:
    """The table's row for a tensor, or None."""
    return _layer_of(ending_of(name), model_type)


def ending_of(name: str) -> str:
    """The last three parts of a name. They say what kind of tensor it is, and few differ."""
    return ".".join(name.rsplit(".", 3)[-3:])


@lru_cache(maxsize=1 << 14)
def _layer_of(ending: str, model_type: str) -> Layer | None:
    parts = path_of(ending).split(".")
    exception = _EXCEPTIONS.get(model_type, {}).get(parts[-1])
    return exception or LAYERS.get(".".join(parts[-2:])) or LAYERS.get(parts[-1])


class Expert(NamedTuple):
    """An expert that is stored as matrices of its own."""

    stack: str
    """The name of all experts of its layer, such as `layers.3.mlp.experts`."""
    number: int


def expert_named(name: str) -> Expert | None:
    match = _EXPERT.match(name)
    return Expert(match["stack"], int(match["index"])) if match else None
