"""Records tiny GGUF files written by llama.cpp's converter, and the originals' outputs.

Run `python -m tests.quantized.record_gguf LLAMA_CPP`, with the folder of llama.cpp's source.
The weights are first put on Q8_0's grid, so that converting them loses nothing.
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from safetensors.torch import save_file

RECORDED = Path(__file__).with_name("recorded")
IDS = [3 + 37 * n % 290 for n in range(100)]
TEXT = " the statement is executed, 12 cafés"
SIZES = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.25,
    "tie_word_embeddings": True,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 2.0, 3.0], "long_factor": [5.0] * 3}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 20}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
MODELS = {
    "llama": {"head_dim": 32, "rope_parameters": LLAMA_3, "max_position_embeddings": 131_072},
    "mistral": {"tie_word_embeddings": False, "sliding_window": None},
    "mixtral": EXPERTS,
    "qwen2": {"rope_parameters": YARN | {"original_max_position_embeddings": 64}},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True},
    "gemma2": GEMMA | {"num_hidden_layers": 2, "final_logit_softcapping": 5.0},
    "gemma3_text": GEMMA
    | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {
        "rope_parameters": LONG_ROPE | {"partial_rotary_factor": 0.75},
        "original_max_position_embeddings": 128,
    },
}


def save_original(kind, folder):
    import sentencepiece
    from gguf import GGMLQuantizationType, dequantize, quantize

    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter.copy_((parameter + 0.1 * torch.randn_like(parameter)).bfloat16())
        else:
            q8_0 = GGMLQuantizationType.Q8_0
            parameter.copy_(torch.from_numpy(dequantize(quantize(parameter.numpy(), q8_0), q8_0)))
    model.save_pretrained(folder)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["while"].splitlines()),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        character_coverage=0.98,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(TEXT)
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    settings = {"chat_template": template, "tokenizer_class": "LlamaTokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if kind == "qwen3_moe":  # its converter takes only a byte-level tokenizer
        trained = transformers.Qwen2Tokenizer().train_new_from_iterator([[topics["while"]]], 300)
        trained.save_pretrained(folder)
    return model.eval()(torch.tensor([IDS])).logits[0, -2:].clone(), torch.tensor(pieces)


if __name__ == "__main__":
    source, outputs = Path(sys.argv[1]), {}
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion.base import TextModel

    TextModel.get_vocab_base_pre = lambda *_: "qwen2"  # it knows only published vocabularies
    torch.manual_seed(0)
    for kind in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            outputs[kind], outputs["pieces"] = save_original(kind, Path(scratch))
            options = ["--outtype=q8_0", f"--model-name={kind}"]
            sys.argv[1:] = [scratch, f"--outfile={RECORDED / kind}.gguf", *options]
            runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
    save_file(outputs, RECORDED / "gguf-expected.safetensors")
