"""A transformers config from GGUF metadata.

transformers has its own mapping, but it drops what it does not know, such as RoPE scaling and
Qwen3's head size. Here a setting is either heeded or refused.
"""

import math
from typing import Any

import numpy as np

from headway.models.quantized.gguf.header import GgufHeader

Json = dict[str, Any]

# By general.architecture: transformers' model type, and its class.
ARCHITECTURES = {
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "qwen3moe": ("qwen3_moe", "Qwen3MoeForCausalLM"),
    "gemma2": ("gemma2", "Gemma2ForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
    "phi3": ("phi3", "Phi3ForCausalLM"),
}
HARMLESS = ("vocab_size", "rope.scaling.finetuned")
LLAMA_3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# llama.cpp knows these by their depth. They scale attention by their width, not their head size.
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


def model_config(header: GgufHeader) -> Json:
    architecture, get = header.architecture, header.get
    if (kind := header.values.get("general.type", "model")) != "model":
        raise header.unsupported(f"the type {kind}")
    if architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise header.unsupported(f"the architecture {architecture} (not one of {known})")
    if get("pooling_type", 0) or not get("attention.causal", True):
        raise header.unsupported("an embedder or a reranker")
    if "token_embd.weight" not in header.tensors:
        raise header.unsupported("no token_embd.weight")
    width, heads = get("embedding_length"), get("attention.head_count")
    size = get("attention.key_length", width // heads)
    if get("attention.value_length", size) != size:
        raise header.unsupported("keys and values of different sizes")
    config = {
        "model_type": ARCHITECTURES[architecture][0],
        "architectures": [ARCHITECTURES[architecture][1]],
        "vocab_size": int(header.tensors["token_embd.weight"][1].shape[1]),
        "hidden_size": width,
        "intermediate_size": get("feed_forward_length"),
        "num_hidden_layers": get("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": get("attention.head_count_kv", heads),
        "head_dim": size,
        "max_position_embeddings": get("context_length"),
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(header, size),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "quantization_config": {"quant_method": "gguf", "float_type": _float_type(header)},
    }
    if architecture in _PARTICULARS:
        config |= _PARTICULARS[architecture](header, config)
    if unknown := [key for key in header.unasked() if key not in HARMLESS]:
        raise header.unsupported(f"the setting {architecture}.{unknown[0]}")
    return config


def _float_type(header: GgufHeader) -> str:
    """GGUF keeps vectors in float32, so the matrices tell what the model was saved in."""
    types = {t.tensor_type.name for _, t in header.tensors.values() if len(t.shape) > 1}
    if types == {"F32"}:
        return "F32"
    overflows_float16 = header.architecture.startswith("gemma")
    return "BF16" if "BF16" in types or (overflows_float16 and "F16" not in types) else "F16"


def _rope(header: GgufHeader, size: int) -> Json:
    get = header.get
    rope = {"rope_type": "default", "rope_theta": get("rope.freq_base", 10_000.0)}
    if (rotated := get("rope.dimension_count", size)) != size:
        if header.architecture != "phi3":
            raise header.unsupported("rotation of a part of each head")
        rope["partial_rotary_factor"] = rotated / size
    factor = get("rope.scaling.factor", get("rope.scale_linear", 1.0)) or 1.0
    kind = get("rope.scaling.type", "linear")
    original = get("rope.scaling.original_context_length", get("context_length"))
    if long := header.take_vector("rope_factors_long.weight"):
        return rope | {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": header.take_vector("rope_factors_short.weight"),
            "attention_factor": get("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original,
        }
    if divisors := header.take_vector("rope_freqs.weight"):
        if factor != 1 or not np.allclose(divisors, _llama_3(rope, size, max(divisors)), rtol=1e-3):
            raise header.unsupported("RoPE frequencies other than Llama 3's")
        return rope | LLAMA_3 | {"rope_type": "llama3", "factor": max(divisors)}
    if kind == "none" or factor == 1:
        return rope
    if kind == "yarn":
        rope["original_max_position_embeddings"] = original
        rope["beta_fast"] = get("rope.scaling.yarn_beta_fast", 32.0)
        rope["beta_slow"] = get("rope.scaling.yarn_beta_slow", 1.0)
    elif kind != "linear":
        raise header.unsupported(f"the RoPE scaling {kind}")
    return rope | {"rope_type": kind, "factor": factor}


def _llama_3(rope: Json, size: int, factor: float) -> Any:
    """What each frequency is divided by. The file has these, and not the settings behind them."""
    low, high, original = LLAMA_3.values()
    turns = original / (2 * math.pi) / rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    return 1 / np.interp(turns, [low, high], [1 / factor, 1])


def _llama(header: GgufHeader, config: Json) -> Json:
    experts, used = header.get("expert_count", 0), header.get("expert_used_count", 0)
    if experts:
        mixtral = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
        return mixtral | {"num_local_experts": experts, "num_experts_per_tok": used}
    return {
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
    }


def _qwen3_moe(header: GgufHeader, config: Json) -> Json:
    if header.get("expert_shared_feed_forward_length", 0):
        raise header.unsupported("a shared expert")
    return {
        "num_experts": header.get("expert_count"),
        "num_experts_per_tok": header.get("expert_used_count"),
        "moe_intermediate_size": header.get("expert_feed_forward_length"),
        "norm_topk_prob": True,  # as llama.cpp always does
    }


def _gemma(header: GgufHeader, config: Json) -> Json:
    get, is_second = header.get, header.architecture == "gemma2"
    is_27b = config["num_hidden_layers"] == GEMMA_27B_LAYERS[header.architecture]
    by_width = config["hidden_size"] // config["num_attention_heads"]
    own = {
        "query_pre_attn_scalar": by_width if is_27b else config["head_dim"],
        "sliding_window": get("attention.sliding_window", 4096 if is_second else 0),
        "final_logit_softcapping": get("final_logit_softcapping", 30.0 if is_second else 0) or None,
    }
    if is_second:
        return own | {"attn_logit_softcapping": get("attn_logit_softcapping", 50.0)}
    period = get("attention.sliding_window_pattern", 6) if own["sliding_window"] else 1
    local = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", 10_000.0)}
    layers = range(1, config["num_hidden_layers"] + 1)
    return own | {
        "sliding_window": own["sliding_window"] or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if n % period else "full_attention" for n in layers],
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local,
        },
    }


def _phi3(header: GgufHeader, config: Json) -> Json:
    original = header.get("rope.scaling.original_context_length", config["max_position_embeddings"])
    window = header.get("attention.sliding_window", 0) or None
    return {"original_max_position_embeddings": original, "sliding_window": window}


_PARTICULARS = {
    "llama": _llama,
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma,
    "gemma3": _gemma,
    "phi3": _phi3,
}
