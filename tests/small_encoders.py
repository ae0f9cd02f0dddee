"""Checkpoints of any architecture with a few thousand weights, and tokenizers to match."""

import json
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

WIDTH, POSITIONS, VOCABULARY = 32, 64, 400
SPECIAL = ["<unk>", "<pad>", "</s>", "<s>", "<mask>", "<|im_start|>", "<|im_end|>"]
CORPUS = ["yes", "no", "The quick brown fox jumps over the lazy dog.", "What is the capital?"] * 9
# By each of the names that configurations give them.
SIZES = {
    WIDTH: "hidden_size d_model dim n_embd emb_dim embed_dim embedding_size embedding_dim "
    "word_embed_proj_dim pooler_hidden_size input_embedding_size output_embedding_size "
    "entity_emb_size true_hidden_size intra_bottleneck_size hidden_size_per_layer_input",
    48: "intermediate_size d_ff hidden_dim ffn_dim encoder_ffn_dim decoder_ffn_dim d_inner n_inner "
    "moe_intermediate_size shared_expert_intermediate_size feed_forward_size ffn_hidden_size dff",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers num_attention_heads num_heads n_head n_heads "
    "encoder_attention_heads decoder_attention_heads num_key_value_heads num_experts_per_tok depth "
    "num_encoder_attention_heads num_decoder_attention_heads",
    4: "num_experts num_local_experts n_routed_experts",
    8: "sliding_window local_attention attention_window rotary_dim",
    16: "head_dim d_kv d_head attention_head_size",
    POSITIONS: "max_position_embeddings n_positions max_encoder_position_embeddings max_seq_len",
    VOCABULARY: "vocab_size entity_vocab_size decoder_vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
TOKENS = {"pad_token_id": 1, "eos_token_id": 2, "bos_token_id": 3, "decoder_start_token_id": 2}
# Derived from the sizes, so they are left for the configuration to derive again.
DERIVED = ("layer_types", "mlp_layer_types", "per_layer_config", "no_rope_layers")
MAX_PARAMETERS = 20_000_000


@cache
def _byte_pairs():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 3), ("</s>", 2)]
    )
    return tokenizer.to_str()


def small_tokenizer(**settings):
    names = ["unk_token", "pad_token", "eos_token", "bos_token", "mask_token"]
    settings = dict(zip(names, SPECIAL, strict=False)) | {"model_max_length": 48} | settings
    backend = Tokenizer.from_str(_byte_pairs())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def small_config(kind, **settings):
    usual = transformers.AutoConfig.for_model(kind).to_dict()
    return transformers.CONFIG_MAPPING[kind].from_dict(_shrunk(usual) | settings)


def _shrunk(config):
    small = {}
    for key, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            small[key] = _shrunk(value)
        elif key in SMALL and type(value) is int and value > 0:
            small[key] = SMALL[key]
        elif key not in DERIVED:
            small[key] = TOKENS.get(key, value)
    if "initializer_range" in small:
        small["initializer_range"] = 0.2  # so that attention is far from uniform
    return small


def save_small(folder, kind="bert", head=transformers.AutoModel, tokenizer=None, **settings):
    config, build = small_config(kind, **settings), getattr(head, "from_config", head)
    with torch.device("meta"):
        if build(config).num_parameters() > MAX_PARAMETERS:
            raise ValueError("the configuration has sizes under names that are not known")
    torch.manual_seed(0)
    model = build(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases start at zero and norms at one, which hides mistakes
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if tokenizer is None:
        types = ["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)
        tokenizer = small_tokenizer(model_input_names=["input_ids", *types, "attention_mask"])
    tokenizer.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
