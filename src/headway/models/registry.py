"""The registry of model architectures. An entry is imported only when a checkpoint needs it."""

from pkgutil import resolve_name
from types import NoneType
from typing import Any, NamedTuple, Protocol

from headway.checkpoints.decoder import DecoderSpec
from headway.checkpoints.encoder import EncoderSpec
from headway.checkpoints.voice import VoiceSpec
from headway.config import ModelConfig
from headway.models.device import Device
from headway.models.runner import LoadContext, LoadedModel


class RunnerModule(Protocol):
    def weight_bytes(self, spec: Any, config: ModelConfig, device: Device) -> int:
        """A lower bound, found without reading the weights."""

    def load(self, spec: Any, context: LoadContext) -> LoadedModel: ...


class Architecture(NamedTuple):
    """Two classes under `headway.models`: a forward pass, and its form for the Triton kernels."""

    portable: str
    triton: str

    def model_class(self, *, on_triton: bool = False) -> Any:
        return resolve_name(f"headway.models.{self.triton if on_triton else self.portable}")


BERT = Architecture("encoder.bert:Bert", "encoder.cuda:CudaBert")
LLAMA = Architecture("decoder.llama:Llama", "decoder.cuda:CudaLlama")

# By the model_type in config.json. An encoder that is not listed runs on transformers.
ENCODERS = dict.fromkeys(
    ["bert", "roberta", "xlm-roberta", "camembert", "mpnet", "distilbert"], BERT
)
DECODERS = dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], LLAMA)

RUNNERS: dict[type, str] = {
    EncoderSpec: "encoder.runner",
    DecoderSpec: "decoder.runner",
    VoiceSpec: "speech.runner",
    NoneType: "custom",  # a custom runner has no checkpoint, and describes itself
}


def runner_module(spec: object) -> RunnerModule:
    module: RunnerModule = resolve_name(f"headway.models.{RUNNERS[type(spec)]}")
    return module
