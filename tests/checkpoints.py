"""Small random checkpoints, saved by the libraries that serve as the reference."""

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.serving import MINILM

SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 96,
    "max_position_embeddings": 66,
    "initializer_range": 0.15,  # large enough that attention is far from uniform
}


def save_transformer(folder, kind="bert", head=transformers.AutoModel, tokens=MINILM, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokens, model_max_length=64)
    settings = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id} | settings
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = getattr(head, "from_config", head)(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases start at zero and norms at one, which hides mistakes
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(folder, after=None, prompts=None, default_prompt_name=None, **settings):
    plain = save_transformer(folder.with_name(f"{folder.name}-plain"), **settings)
    after = after or [modules.Pooling(64, "mean"), modules.Normalize()]
    model = SentenceTransformer(
        modules=[modules.Transformer(str(plain)), *after],
        prompts=prompts,
        default_prompt_name=default_prompt_name,
    )
    model.save(str(folder), create_model_card=False)
    return folder
