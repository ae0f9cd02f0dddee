"""Compares Headway with sentence-transformers on a small random checkpoint of every architecture.

python -m tests.encoder_sweep [embed|rerank|sparse[:MODEL_TYPE]]...
"""

import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder.modules import SpladePooling
from transformers.models.auto import modeling_auto, processing_auto

from headway.checkpoints.encoder import read_spec
from headway.checkpoints.modality import other_modality
from headway.config import ModelConfig
from headway.errors import SetupError, one_line
from tests.in_process import InProcessEncoder
from tests.server_process import cosines
from tests.small_configs import VOCABULARY
from tests.small_encoders import POSITIONS, WIDTH, edit_json, save_small, small_tokenizer

TEXTS = [
    "What is the capital?",
    "a",
    " Größe, 東京!",
    "The quick brown fox jumps. " * 60,
    "dog " * 9,
]
PAIRS = [(TEXTS[0], text) for text in TEXTS] + [(TEXTS[3], TEXTS[0])]
ENCODERS = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
KINDS = {
    "embed": list(modeling_auto.MODEL_MAPPING_NAMES),
    "rerank": list(modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
    "sparse": list(ENCODERS),
}
MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [2, 3, 3]}
# What an architecture needs besides small sizes.
SETTINGS = {
    "funnel": {"block_sizes": [1, 1], "block_repeats": [1, 1], "architectures": ["FunnelModel"]},
    "xmod": {"default_language": "en_XX"},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0, "mask_token_id": 4},
    "squeezebert": dict.fromkeys(["q_groups", "k_groups", "v_groups"], 2),
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "modernbert": {"global_attn_every_n_layers": 2},
    "esmc": {"head_dim": 16, "num_key_value_heads": 4},
    "lilt": {"hidden_size": 96},
    **{kind: {"rope_parameters": MULTIMODAL_ROPE} for kind in ("qwen2_vl_text", "qwen2_5_vl_text")},
}


class TooLong(Exception):
    """Headway would give the model more tokens than it has positions for."""


def own_tokenizer(kind):
    """These give their special tokens a token type of their own."""
    letters = [*"abcdefghijklmnopqrstuvwxyz.?!"]
    special = ["<pad>", "<s>", "</s>", "<unk>", "<mask>", "<cls>", "<sep>"]
    if kind == "xlnet":
        pieces = [(piece, -1.0) for piece in [*special, "▁", *letters]]
        return transformers.XLNetTokenizer(vocab=pieces, unk_id=3, model_max_length=48)
    if kind == "funnel":
        pieces = [*special, *letters, *(f"##{letter}" for letter in letters)]
        vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
        return transformers.FunnelTokenizer(vocab=vocabulary, model_max_length=48)
    return None


def save(folder, kind, head, **settings):
    plain = folder / "plain"
    save_small(plain, kind, head, own_tokenizer(kind), **SETTINGS.get(kind, {}) | settings)
    if kind in processing_auto.PROCESSOR_MAPPING_NAMES:
        # A multimodal model's processor needs torchvision, and for text it calls its tokenizer.
        name = type(small_tokenizer()).__name__
        edit_json(plain / "processor_config.json", processor_class=name)
    return str(plain)


def embedder(folder, kind):
    transformer = modules.Transformer(save(folder, kind, transformers.AutoModel))
    poolings = modules.Pooling(WIDTH, ("cls", "mean", "lasttoken"))
    model = SentenceTransformer(modules=[transformer, poolings], device="cpu")
    model.save(str(folder), create_model_card=False)
    # More than its positions. Where those are a table, Headway warns and stops at its end.
    edit_json(folder / "sentence_bert_config.json", max_seq_length=POSITIONS + 16)
    model.encode(TEXTS[:3], batch_size=1)
    model.max_seq_length = read_spec(folder, ModelConfig(source=str(folder))).max_length
    try:
        return model.encode(TEXTS, batch_size=1)
    except (IndexError, RuntimeError) as error:
        raise TooLong(f"it cannot read {model.max_seq_length} tokens: {error}") from None


def reranker(folder, kind):
    plain = save(folder, kind, transformers.AutoModelForSequenceClassification, num_labels=1)
    model = CrossEncoder(plain, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model.predict(PAIRS, batch_size=1, activation_fn=torch.nn.Identity())[:, None]


def sparse_embedder(folder, kind):
    plain = save(folder, kind, transformers.AutoModelForMaskedLM)
    transformer = modules.Transformer(plain, transformer_task="fill-mask")
    model = SparseEncoder(modules=[transformer, SpladePooling()], device="cpu")
    model.save(str(folder), create_model_card=False)
    return model.encode(TEXTS, batch_size=1, convert_to_sparse_tensor=False).numpy()


def dense(outputs, width):
    rows = np.zeros((len(outputs), width))
    for row, (terms, weights) in zip(rows, outputs, strict=True):
        row[terms.astype(int)] = weights
    return rows


def outcome(folder, task, kind):
    """Returns "matches", "refused", "wrong" or "no reference", and the details."""
    try:
        if modality := other_modality(transformers.AutoConfig.for_model(kind).to_dict()):
            return "refused", f"it is {modality}"
        save_model = {"embed": embedder, "rerank": reranker, "sparse": sparse_embedder}[task]
        expected = save_model(folder, kind)
        if not np.isfinite(expected).all():
            raise ValueError("its output is not finite")
    except SetupError as error:
        return "refused", str(error)
    except TooLong as error:
        return "wrong", str(error)
    except Exception as error:
        return "no reference", one_line(error)[:150]
    items = PAIRS if task == "rerank" else TEXTS
    try:
        model = InProcessEncoder(folder)
        runs = {"batched": model.run(items), "alone": [model.run([item])[0] for item in items]}
    except SetupError as error:
        return "refused", str(error)
    except Exception as error:
        return "wrong", one_line(error)
    for how, outputs in runs.items():
        ours = dense(outputs, expected.shape[1]) if task == "sparse" else np.array(outputs)
        if ours.shape != expected.shape:
            return "wrong", f"{how}: the shape is {ours.shape}, not {expected.shape}"
        if task == "rerank" and not np.allclose(ours, expected, rtol=1e-3, atol=1e-3):
            return "wrong", f"{how}: logits differ by {abs(ours - expected).max(axis=1)}"
        if task != "rerank" and not cosines(ours, expected).min() > 0.9999:
            return "wrong", f"{how}: the cosines are {cosines(ours, expected)}"
    return "matches", f"{model.runner.path}, {model.spec.max_length} tokens"


def main(arguments):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for task, _, named in (argument.partition(":") for argument in arguments or KINDS):
        for kind in [named] if named else KINDS[task]:
            with tempfile.TemporaryDirectory() as folder:
                result, details = outcome(Path(folder), task, kind)
            counts[task, result] += 1
            print(f"{task}:{kind}\t{result}\t{details}", flush=True)
    for (task, result), count in sorted(counts.items()):
        print(f"{task}, {result}: {count}")
    return any(result == "wrong" for _, result in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
