"""What transformers computes for a few probes: each alone, in float32, on the CPU."""

import gc
import inspect
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from headway.errors import SetupError, one_line
from headway.models.encoder.architecture import NoReference
from headway.models.encoder.pretrained import Pretrained, restore_constants, sliding_window
from headway.models.encoder.unused import has_scoring_head
from headway.protocol.inputs import Input, pack_ids

TEXT = (
    "Which ferry leaves Zürich's harbour at 7:45, and does it cost more than €12? The NIGHT boat "
    "carries bicycles, parcels and 300 people; in winter (东京 aside) nobody needs to book ahead!"
)
LENGTHS, THOROUGH_LENGTHS = (7, 20), (7, 20, 20, 33, 70, 150)  # tokens; a longer probe is added
LONG, THOROUGH_LONG = 40, 1024
# The longest probe is cut to this many tokens × parameters: a few seconds of one core.
BUDGET, THOROUGH_BUDGET = 2e11, 2e12


@dataclass(frozen=True)
class Probe:
    text: str | tuple[str, str]
    all_ids: list[int]  # from transformers' tokenizer, before truncation
    input: Input
    expected: Tensor  # rows, as `EncoderArchitecture` gives them


@dataclass(frozen=True)
class ProbeSet:
    source: Pretrained
    probes: list[Probe]  # shortest first
    peak: float  # the largest activation


class EncoderReference:
    """Keeps the outputs for the next path, and never the model."""

    def __init__(self, source: Pretrained) -> None:
        self._source, self._spec = source, source.spec
        self._made: dict[bool, ProbeSet] = {}
        self._peak = 0.0

    def probes(self, thorough: bool) -> ProbeSet:
        if thorough not in self._made:
            try:
                probes = self._compute(thorough)
            except MemoryError:
                raise
            except Exception as error:
                model = f"this {self._source.config['model_type']} model"
                message = f"transformers cannot run {model} on a text ({one_line(error)})"
                raise NoReference(message) from error
            gc.collect()  # unmaps the weights
            if not all(probe.expected.isfinite().all() for probe in probes):
                raise SetupError("the model gives NaN or infinity, even in transformers in float32")
            probes.sort(key=lambda probe: probe.input.tokens)
            self._made[thorough] = ProbeSet(self._source, probes, self._peak)
        return self._made[thorough]

    def _compute(self, thorough: bool) -> list[Probe]:
        """The weights stay mapped from their files, and each is widened only while it is used."""
        source = self._source
        is_plain = not source.runs_own_code and not source.config.get("quantization_config")
        if is_plain and source.saved_dtype != torch.float32:
            with suppress(RuntimeError):  # a model that casts its inputs to its weights' type
                return self._run(source.saved_dtype, thorough)
        return self._run(torch.float32, thorough)

    def _run(self, dtype: torch.dtype, thorough: bool) -> list[Probe]:
        model = self._source.load(dtype)
        for module in model.modules():
            if not any(module.children()):
                module.register_forward_hook(self._note_peak)
        if dtype != torch.float32:
            _widen_on_use(model)
        lengths = [*(THOROUGH_LENGTHS if thorough else LENGTHS), _longest(model, thorough)]
        return [self._probe(model, *each) for each in enumerate(lengths)]

    def _note_peak(self, _module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        for tensor in (*arguments[:1], output):
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel():
                self._peak = max(self._peak, tensor.abs().max().item())

    @torch.inference_mode()
    def _probe(self, model: Any, number: int, length: int) -> Probe:
        spec, tokenizer = self._spec, self._source.tokenizer
        words = list(islice(cycle(TEXT.split()), 5 * number, 5 * number + length))
        texts = [" ".join(part) for part in ((words[:2], words[2:]) if spec.labels else [words])]
        encoded = tokenizer(*texts, truncation=True, max_length=min(length, spec.max_length))
        # A tokenizer may know more tokens than its model does.
        ids = [id_ % (spec.vocabulary or id_ + 1) for id_ in encoded["input_ids"]]
        arguments: dict[str, Any] = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        segments = encoded.encodings[0].type_ids if spec.preprocessing.has_segments else []
        if self._source.segment_count(model) > 1:
            arguments["token_type_ids"] = segments
        arguments = {name: torch.tensor([row]) for name, row in arguments.items()}
        if spec.score_tokens and "logits_to_keep" in inspect.signature(model.forward).parameters:
            arguments["logits_to_keep"] = 1
        output = model(**arguments)
        if spec.score_tokens:
            expected = output.logits[:, -1, spec.score_tokens]
        elif has_scoring_head(spec):
            expected = output.logits
        else:
            expected = (output.logits if spec.task == "sparse" else output[0])[0]
        second = len(ids) - segments.index(1) if 1 in segments else 0
        all_ids = tokenizer(*texts, verbose=False)["input_ids"]
        text = (texts[0], texts[1]) if spec.labels else texts[0]
        return Probe(text, all_ids, Input(len(ids), pack_ids(ids), second), expected)


class _Widened(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _widen_on_use(model: Any) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.float() if buffer.is_floating_point() else buffer)
    restore_constants(model)  # they were rounded to the weights' type
    for module in list(model.modules()):
        if type(module) is nn.Embedding and module.num_embeddings > 10_000:  # only the rows read
            module.register_forward_hook(lambda _module, _ids, rows: rows.float())
            continue
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, _Widened(), unsafe=True)


def _longest(model: Any, thorough: bool) -> int:
    """Past any sliding window, since a mistake in one shows only there."""
    window = sliding_window(model)
    wanted = max(2 * window + 16, THOROUGH_LONG * thorough)
    affordable = int((THOROUGH_BUDGET if thorough else BUDGET) / model.num_parameters())
    if affordable <= window and not thorough:
        return LONG
    return max(min(wanted, affordable), LONG)
