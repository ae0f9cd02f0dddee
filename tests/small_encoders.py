"""Checkpoints of any architecture with a few thousand weights, and tokenizers to match."""

import json
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.small_configs import SMALL, VOCABULARY, small_config

WIDTH, POSITIONS = SMALL["hidden_size"], SMALL["max_position_embeddings"]
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<mask>", "<|im_start|>", "<|im_end|>"]
CORPUS = ["yes", "no", "The quick brown fox jumps over the lazy dog.", "What is the capital?"] * 9
# Settings that only encoders have.
SETTINGS = {
    **dict.fromkeys(["dim", "pooler_hidden_size", "entity_emb_size", "true_hidden_size"], WIDTH),
    **dict.fromkeys(["d_ff", "hidden_dim", "feed_forward_size"], 96),
    **dict.fromkeys(["d_kv", "d_head", "local_attention", "attention_window"], 16),
    "intra_bottleneck_size": WIDTH,
    "entity_vocab_size": 10,
    "decoder_vocab_size": VOCABULARY,
    "max_encoder_position_embeddings": POSITIONS,
    "initializer_range": 0.15,  # so that attention is far from uniform
}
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
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 1), ("</s>", 2)]
    )
    return tokenizer.to_str()


def small_tokenizer(**settings):
    names = ["pad_token", "bos_token", "eos_token", "unk_token", "mask_token"]
    settings = dict(zip(names, SPECIAL, strict=False)) | {"model_max_length": 48} | settings
    backend = Tokenizer.from_str(_byte_pairs())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def save_small(folder, kind="bert", head=transformers.AutoModel, tokenizer=None, **settings):
    usual = transformers.AutoConfig.for_model(kind).to_dict()
    own = {name: value for name, value in SETTINGS.items() if usual.get(name)}
    own |= {name: usual[name] for name in usual.keys() & {"is_decoder"}}
    own |= {"decoder_start_token_id": 2} if usual.get("is_encoder_decoder") else {}
    config, build = small_config(kind, **own | settings), getattr(head, "from_config", head)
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
        types = ["token_type_ids"] * ((usual.get("type_vocab_size") or 0) > 1)
        tokenizer = small_tokenizer(model_input_names=["input_ids", *types, "attention_mask"])
    tokenizer.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
