"""Making a model ready to be scheduled."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from headway import __version__
from headway.checkpoints.decoder import DecoderSpec
from headway.config import ModelConfig
from headway.runners import Encoder, Runner, finish
from headway.runners.custom import CustomRunner
from headway.runners.decoder.runner import DecoderRunner
from headway.runners.device import Device
from headway.runners.encoder.runner import EncoderRunner
from headway.runners.whole import WholeInputs
from headway.scheduling import ModelPlan
from headway.scheduling.plan import GAP_USED, default_budget
from headway.worker.calibration import SHORT, cost_of
from headway.worker.messages import Load, Loaded, Setup


def load_model(order: Load, device: Device, setup: Setup) -> tuple[Runner[Any], Loaded]:
    config = ModelConfig.model_validate_json(order.config)

    def measure(runner: Runner[Any], *traits: object, divisible: bool) -> ModelPlan:
        setting = ", ".join(map(str, (*traits, device.fingerprint(), f"headway {__version__}")))
        cost = cost_of(runner, setting, Path(setup.state_dir), divisible=divisible)
        budget = config.max_batch_tokens or default_budget(cost)
        return ModelPlan(order.model, cost, budget, config.max_batch_size, divisible=divisible)

    where = (device.lanes, str(device))
    if isinstance(order.spec, DecoderSpec):
        decoder = DecoderRunner(order.spec, config, device, 1 / max(setup.decoders, 1))
        finish(decoder.rehearse(1, 1, 0))
        traits = (decoder.spec.folder, decoder.backend.name, decoder.dtype)
        plan = measure(decoder, *traits, divisible=True)
        plan = replace(plan, step_ms=GAP_USED * setup.gap_ms, blocks=decoder.blocks)
        return decoder, Loaded(
            order.id, decoder.spec, plan, 0, decoder.tokenizer(), *where, decoder.dtype
        )
    encoder: Encoder
    if order.spec is None:
        encoder = CustomRunner(config, device)
    else:
        encoder = EncoderRunner(order.spec, config, device)
    spec, tokenizer, runner = encoder.spec, encoder.tokenizer(), WholeInputs(encoder)
    [output] = finish(encoder.run([encoder.sample(min(SHORT, spec.max_length))]))
    dtype = str(device.dtype(config.dtype)).removeprefix("torch.")
    model = (spec.folder or config.source, config.runner or "default runner", spec.task, dtype)
    plan = replace(measure(runner, *model, divisible=False), padded=encoder.padded)
    return runner, Loaded(order.id, spec, plan, output.size, tokenizer, *where, dtype)
