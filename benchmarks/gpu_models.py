"""Random checkpoints in the shapes of real models, and a server for them. No downloads."""

import re
import signal
import string
import subprocess
import sys
import time
from contextlib import contextmanager

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.workload import prose

BGE_LARGE = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "max_position_embeddings": 512,
    "vocab_size": 30_522,
}
LLAMA_8B = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14_336,
    "max_position_embeddings": 32_768,
    "vocab_size": 128_256,
}
WORDS = re.findall("[a-z]+", prose().lower())  # each is one token to an encoder
START_TIMEOUT_S = 300


def random_model(kind, head, settings, device):
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        model = head.from_config(transformers.AutoConfig.for_model(kind, **settings))
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases start at zero and norms at one, which hides mistakes
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval().requires_grad_(False)


def save_encoder(folder, kind="bert", head=transformers.AutoModel, device="cuda", **settings):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(WORDS))]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = transformers.BertTokenizer(vocabulary, model_max_length=500)
    tokenizer.save_pretrained(folder)
    model = random_model(kind, head, BGE_LARGE | {"pad_token_id": 0} | settings, device)
    model.half().save_pretrained(folder)
    return folder


def save_embedder(folder, pooling="cls", **settings):
    transformer = modules.Transformer(str(save_encoder(folder / "plain", **settings)))
    width = transformer.auto_model.config.hidden_size
    parts = [transformer, modules.Pooling(width, pooling), modules.Normalize()]
    SentenceTransformer(modules=parts, device="cpu").save(str(folder), create_model_card=False)
    return folder


def save_decoder(folder, kind="llama", dtype=torch.bfloat16, device="cuda", **settings):
    """Returns the model. Its layers share weights, to keep the file small, but load separately."""
    settings = LLAMA_8B | {"bos_token_id": 0, "eos_token_id": 0, "dtype": dtype} | settings
    model = random_model(kind, transformers.AutoModelForCausalLM, settings, device)
    first, *others = model.model.layers
    for layer in others:
        layer.load_state_dict(first.state_dict())
    weights = model.state_dict()
    like = {name: re.sub(r"layers\.\d+", "layers.0", name) for name in weights}
    distinct = {name: weights[name].cpu() for name in set(like.values())}
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    torch.save({name: distinct[like[name]] for name in weights}, folder / "pytorch_model.bin")
    _byte_tokenizer(settings["vocab_size"]).save_pretrained(folder)
    return model


def _byte_tokenizer(size):
    pieces = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"{string.ascii_lowercase[id_ % 26]}{id_}" for id_ in range(len(pieces), size)]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    )


@contextmanager
def served(folder, config):
    """Yields the address of `headway serve`, whose log is `folder`/log."""
    (folder / "headway.toml").write_text(config)
    command = [sys.executable, "-m", "headway", "serve", "--host", "127.0.0.1", "--port", "0"]
    command += ["--config", folder / "headway.toml", "--state-dir", folder / "state"]
    log, deadline = folder / "log", time.monotonic() + START_TIMEOUT_S
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not (ready := re.search(r"ready at (\S+)\n", log.read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield ready[1]
        finally:
            server.send_signal(signal.SIGINT)
