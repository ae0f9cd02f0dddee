"""The BERT-like architectures of the tuned path. They differ in little but their names."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Family:
    """Where a checkpoint keeps each part. The defaults are BERT's."""

    layer: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"
    segments: str | None = "embeddings.token_type_embeddings.weight"
    relative_bias: str | None = None
    # The scoring head is two linear layers with an activation between them.
    head: tuple[str, str] = ("pooler.dense", "classifier")
    head_activation: Callable[[Tensor], Tensor] = torch.tanh
    renamed: dict[str, str] = field(default_factory=dict)  # its configuration's keys, to BERT's


BERT = Family()
ROBERTA = replace(BERT, head=("classifier.dense", "classifier.out_proj"))
MPNET = replace(
    ROBERTA,
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    out="attention.attn.o",
    attention_norm="attention.LayerNorm",
    segments=None,
    relative_bias="encoder.relative_attention_bias.weight",
)
DISTILBERT = Family(
    layer="transformer.layer",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    out="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    output_norm="output_layer_norm",
    segments=None,
    head=("pre_classifier", "classifier"),
    head_activation=torch.relu,
    renamed={
        "n_heads": "num_attention_heads",
        "n_layers": "num_hidden_layers",
        "activation": "hidden_act",
        "dim": "hidden_size",
    },
)

FAMILIES = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "camembert": ROBERTA,
    "mpnet": MPNET,
    "distilbert": DISTILBERT,
}
