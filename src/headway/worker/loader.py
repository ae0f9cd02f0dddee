"""Loads a model through the registry, and calibrates its cost for the scheduler."""

from pathlib import Path

from headway import __version__
from headway.checkpoints.spec import read
from headway.config import ModelConfig, WorkerConfig
from headway.models.device import Device
from headway.models.registry import runner_module
from headway.models.runner import LoadContext, LoadedModel, Runner
from headway.protocol.messages import Load, Setup
from headway.scheduling import ModelPlan
from headway.scheduling.plan import GAP_USED, MIN_BUDGET, default_budget
from headway.worker.calibration import cost_of, warm_up
from headway.worker.room import check_room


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
    kv_share = check_room(spec, config, device, command.copies) if spec else 1
    kv_share /= max(setup.decoders + setup.other_decoders, 1)
    context = LoadContext(
        command.model, config, device, GAP_USED * setup.gap_ms, kv_share, calibrate
    )
    return runner_module(spec).load(spec, context)
