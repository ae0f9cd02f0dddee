"""Loads a model with the runner for its kind, and calibrates its cost for the scheduler."""

from importlib import import_module
from pathlib import Path
from types import NoneType

from headway import __version__
from headway.checkpoints.decoder import DecoderSpec
from headway.checkpoints.encoder import EncoderSpec
from headway.checkpoints.spec import Spec, read
from headway.checkpoints.voice import VoiceSpec
from headway.config import ModelConfig, WorkerConfig
from headway.errors import SetupError
from headway.models.device import Device
from headway.models.runner import LoadContext, LoadedModel, Runner
from headway.models.self_check import SelfCheck
from headway.protocol.messages import Load, Setup
from headway.scheduling import ModelPlan
from headway.scheduling.plan import GAP_USED, MIN_BUDGET, default_budget
from headway.worker.calibration import cost_of, warm_up

# Each module has `load(spec, context)`. Those with a checkpoint also have
# `weight_bytes(spec, config, device)`: a lower bound, found without reading the weights.
RUNNERS: dict[type, str] = {
    EncoderSpec: "headway.models.encoder.runner",
    DecoderSpec: "headway.models.decoder.runner",
    VoiceSpec: "headway.models.speech.runner",
    NoneType: "headway.models.custom",  # a custom runner has no checkpoint, and describes itself
}


def load_model(command: Load, device: Device, setup: Setup) -> LoadedModel:
    def calibrate(
        runner: Runner, *traits: object, divisible: bool = False, step: int = MIN_BUDGET
    ) -> ModelPlan:
        setting = ", ".join(map(str, (*traits, device.fingerprint(), f"headway {__version__}")))
        if device.is_gpu:
            warm_up(runner)
        cost = cost_of(runner, setting, Path(setup.state_dir), divisible=divisible)
        budget = config.max_batch_tokens or default_budget(cost, step)
        plan = ModelPlan(command.model, cost, budget, config.max_batch_size, divisible=divisible)
        pool = WorkerConfig.model_validate_json(setup.config)
        return plan.capped(pool.max_batch_tokens, pool.max_batch_size)

    config, spec = ModelConfig.model_validate_json(command.config), command.spec
    if spec and not Path(spec.path).exists():  # the front is on another machine
        spec = read(config)
    kv_share = check_weights_fit(spec, config, device, command.copies) if spec else 1
    kv_share /= max(setup.decoders + setup.other_decoders, 1)
    step_ms = GAP_USED * setup.gap_ms
    check = SelfCheck(Path(setup.state_dir), device.hardware())
    context = LoadContext(command.model, config, device, step_ms, kv_share, calibrate, check)
    model: LoadedModel = import_module(RUNNERS[type(spec)]).load(spec, context)
    return model


def check_weights_fit(spec: Spec, config: ModelConfig, device: Device, copies: int) -> float:
    """Refuses only what cannot work: activations and caches need memory too.

    Of the memory that is free after one copy is loaded, returns the fraction that the others leave.
    """
    needed: int = import_module(RUNNERS[type(spec)]).weight_bytes(spec, config, device)
    free = device.free_bytes()
    if copies * needed > free:
        weights = f"{copies} copies of its weights" if copies > 1 else "its weights"
        raise SetupError(
            f"{weights} take {copies * needed / 1e9:,.1f} GB, and {device.torch_device} has "
            f"{free / 1e9:,.1f} GB free; give it fewer replicas or models, or another device"
        )
    return max(free - copies * needed, 1) / max(free - needed, 1)
