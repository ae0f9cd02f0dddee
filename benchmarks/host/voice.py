"""A stand-in for ONNX Runtime's CUDA provider. As there, a run returns once the device is done."""

import numpy as np
import onnxruntime

from benchmarks.host.device import STREAM
from benchmarks.host.times import AUDIO_S_PER_S

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
SAMPLE_RATE = 22_050


class StandInSession(onnxruntime.InferenceSession):
    """Computes only its first input. Later outputs repeat that one's, in the shape that is due."""

    def __init__(self, model, options, providers):
        super().__init__(model, options, [CPU])
        self._examples = None

    def get_providers(self):
        return [CUDA, CPU]

    def run(self, names, inputs):
        rows, *_, width = next(each.shape for each in inputs.values() if each.ndim > 1)
        if width == 1 and self._examples is None:  # too short to learn from
            return super().run(names, inputs)
        if self._examples is None:
            self._examples = self._probe(
                names, {n: _first_row(n, x) for n, x in inputs.items()}, width
            )
        outputs = []
        for example, growth, example_width in self._examples:
            shape = example.shape + growth * (width - example_width)
            outputs.append(np.resize(example, (rows, *shape[1:])))
            if shape[1] == 1 and growth[-1] > 1:  # samples; all of the voice's time is taken here
                STREAM.launch(outputs[-1].size / SAMPLE_RATE / AUDIO_S_PER_S)
                STREAM.synchronize()
        return outputs

    def _probe(self, names, inputs, width):
        """Each output, with how much its axes grow for each column of input."""
        shorter = {name: x[..., :-1] if x.ndim > 1 else x for name, x in inputs.items()}
        if "input_lengths" in inputs:
            shorter["input_lengths"] = np.minimum(inputs["input_lengths"], width - 1)
        pairs = zip(super().run(names, inputs), super().run(names, shorter), strict=True)
        return [(whole, np.subtract(whole.shape, less.shape), width) for whole, less in pairs]


def _first_row(name, x):
    return x if name == "scales" else x[:1]


def install():
    onnxruntime.InferenceSession = StandInSession
    onnxruntime.get_available_providers = lambda: [CUDA, CPU]
