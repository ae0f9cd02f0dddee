"""Runs a built-in or custom encoder, which computes each input whole and gives one output."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from headway.checkpoints.encoder import EncoderSpec
from headway.models.runner import BatchItem, BatchSteps, LoadContext, LoadedModel, Runner, finish
from headway.protocol.inputs import Floats, Input
from headway.protocol.messages import Submit
from headway.scheduling import Job, Result

SAMPLE_TOKENS = 16


class EncoderModel(Protocol):
    spec: EncoderSpec
    padded: bool

    def run(self, inputs: Sequence[Input]) -> BatchSteps[Sequence[Floats]]:
        """One output for each input."""

    def sample(self, tokens: int) -> Input:
        """A dummy input of this length, for calibration."""

    def tokenizer(self) -> str | None:
        """A `tokenizers` description for the front, or None if the encoder takes text."""


class EncoderStage(Runner):
    def __init__(self, encoder: EncoderModel, *, launches_async: bool = False) -> None:
        self._encoder, self.launches_async = encoder, launches_async
        self.max_length = encoder.spec.max_length

    def make_jobs(self, command: Submit) -> dict[Job, Input]:
        inputs = enumerate(command.inputs, command.first_job)
        return {command.routing.job(id_, item.tokens): item for id_, item in inputs}

    def run(self, items: Sequence[BatchItem[Input]]) -> BatchSteps[list[Result]]:
        outputs = yield from self._encoder.run([item.payload for item in items])
        return [_result(output) for output, _ in zip(outputs, items, strict=True)]

    def dummy_run(self, rows: int, length: int, context: int) -> BatchSteps[object]:
        return self._encoder.run([self._encoder.sample(length)] * rows)


def load_encoder(
    encoder: EncoderModel, context: LoadContext, *, int8: bool = False, launches_async: bool = False
) -> LoadedModel:
    spec, config, tokenizer = encoder.spec, context.config, encoder.tokenizer()
    stage = EncoderStage(encoder, launches_async=launches_async)
    [output] = finish(encoder.run([encoder.sample(min(SAMPLE_TOKENS, spec.max_length))]))
    dtype = "int8" if int8 else str(context.device.dtype(config.dtype)).removeprefix("torch.")
    traits = (spec.folder or config.source, config.runner or "default runner", spec.task, dtype)
    plan = replace(context.calibrate(stage, *traits), padded=encoder.padded)
    return LoadedModel(spec, [(plan, stage)], dtype, tokenizer, output.size)


def _result(output: Floats) -> Result:
    if not np.isfinite(output).all():
        return Result(error="the model's output holds NaN or infinity")
    return Result(output.tobytes())
