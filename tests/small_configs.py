"""Shrinks the default configuration of any of transformers' architectures."""

import dataclasses

import transformers

VOCABULARY, LAYERS = 320, 4
SIZES = {
    0: "num_nextn_predict_layers num_mtp_layers",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    2: """num_key_value_heads swa_num_key_value_heads num_global_key_value_heads num_experts_per_tok
        moe_k moe_topk top_k_experts linear_num_key_heads index_num_heads o_groups
        zero_expert_num max_window_layers num_kv_shared_layers depth""",
    4: """num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_blocks
        num_decoder_layers num_encoder_layers num_attention_heads n_head n_heads num_heads
        attention_heads decoder_attention_heads encoder_attention_heads swa_num_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads linear_num_heads num_experts
        linear_num_value_heads num_local_experts n_routed_experts moe_num_experts""",
    8: "qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads laurel_rank adapter_rank",
    16: """head_dim swa_head_dim global_head_dim kv_channels dim_head qk_nope_head_dim v_head_dim
        linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim
        mamba_head_dim mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size
        hidden_size_per_layer_input index_topk router_hidden_size index_n_heads indexer_n_heads""",
    20: """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size
        local_attention_window_len""",
    32: """kv_lora_rank q_lora_rank o_lora_rank moe_intermediate_size expert_ffn_hidden_size
        shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size hc_lowrank downsample_hidden_size""",
    64: """hidden_size d_model n_embd emb_dim embedding_size input_embedding_size lru_width
        output_embedding_size word_embed_proj_dim attention_hidden_size out_hidden_size
        adapter_in_dim adapter_out_dim adapter_input_size hidden_size_global embedding_dim""",
    96: """intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff
        dim_ff dense_intermediate_size intermediate_size_mlp first_dense_intermediate_size
        mlp_only_intermediate_size mlp_dim""",
    128: "mamba_d_ssm",
    256: "max_position_embeddings n_positions max_seq_len",
    VOCABULARY: """vocab_size vocab_size_per_layer_input unpadded_vocab_size ngram_vocab_size_base
        encoder_hash_byte_group_vocab""",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")

# What the rules above cannot know, by model type.
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
MAMBA = ["linear_attention", "full_attention"] * 2
SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96},
    },
    "deepseek_v2": EXPERTS,
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "dots3_note_text": {
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_q_lora_rank": 32,
        "swa_kv_lora_rank": 32,
        "swa_head_dim": 24,
        "swa_qk_nope_head_dim": 16,
        "swa_v_head_dim": 16,
    },
    "gemma4_text": {"global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "dots1": EXPERTS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": MAMBA},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": CONVOLUTIONS,
    "lfm2_moe": CONVOLUTIONS,
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "lsh"]},
    "xmod": {"default_language": "en_XX"},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "qk_dim_factor": 1.0},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
}


def small_config(kind, **settings):
    default = transformers.AutoConfig.for_model(kind)
    return type(default)(**_shrunk(default) | settings)


def _shrunk(config):
    """Only what is changed, so that the class derives the rest again."""
    values, small = config.to_dict(), {}
    declared = {field.name: field.default for field in dataclasses.fields(config)}
    depth = next((values[name] for name in DEPTHS if values.get(name)), None)
    for name, value in values.items():
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            small[name] = _shrunk(inner) | {"model_type": inner.model_type}
        elif name not in declared:
            continue
        elif name in SMALL and type(value) is int and value > 0:
            small[name] = SMALL[name]
        elif isinstance(value, list) and len(value) == depth:
            small[name] = _some_of_each(value)
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            usual = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
            small[name] = usual.get(name, VOCABULARY - 1 - len(small) % 40)
    small |= {"is_decoder": True} if "is_decoder" in declared else {}
    if "kv_lora_rank" in small and "num_key_value_heads" in small:  # latent attention has no groups
        small["num_key_value_heads"] = SMALL["num_attention_heads"]
        small.pop("head_dim", None)
    return small | SPECIAL.get(config.model_type, {})


def _some_of_each(layers):
    kinds = [each for at, each in enumerate(layers) if each not in layers[:at]]
    return (kinds * LAYERS)[:LAYERS]
