"""A model's whole path from text to output, with no server around it."""

from headway.checkpoints.encoder import read_spec
from headway.config import ModelConfig, WorkerConfig
from headway.gateway.outputs import vectors
from headway.gateway.text import Reading, TextEncoder
from headway.runners import finish
from headway.runners.device import Device
from headway.runners.encoder.runner import EncoderRunner


class InProcess:
    def __init__(self, folder, **settings):
        config = ModelConfig(source=str(folder), **settings)
        self.spec = read_spec(folder, config)
        self.runner = EncoderRunner(self.spec, config, Device.choose(WorkerConfig(device="cpu")))
        self._text = TextEncoder(self.spec, config, self.runner.tokenizer())

    def inputs(self, items, reading=None):
        return self._text.encode(items, reading or Reading())

    def run(self, items):
        return finish(self.runner.run(self.inputs(items)))

    def embed(self, texts):
        outputs = self.run(texts)
        as_bytes = [output.tobytes() for output in outputs]
        return vectors(as_bytes, len(outputs[0]), normalize=self.spec.normalize)
