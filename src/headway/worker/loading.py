"""Making a model ready to be scheduled."""

from pathlib import Path

from headway import __version__
from headway.config import ModelConfig
from headway.runners import Runner, finish
from headway.runners.custom import CustomRunner
from headway.runners.device import Device
from headway.runners.encoder.runner import EncoderRunner
from headway.scheduling import ModelPlan
from headway.scheduling.plan import default_budget
from headway.worker.calibration import SHORT, cost_of
from headway.worker.messages import Load, Loaded


def load_model(order: Load, device: Device, state_dir: Path) -> tuple[Runner, Loaded]:
    config = ModelConfig.model_validate_json(order.config)
    runner: Runner
    if order.spec is None:
        runner = CustomRunner(config, device)
    else:
        runner = EncoderRunner(order.spec, config, device)
    spec, tokenizer = runner.spec, runner.tokenizer()
    [output] = finish(runner.run([runner.sample(min(SHORT, spec.max_length))]))
    dtype = str(device.dtype(config.dtype)).removeprefix("torch.")
    model = (spec.folder or config.source, config.runner or "default runner", spec.task, dtype)
    setting = ", ".join(map(str, (*model, device.fingerprint(), f"headway {__version__}")))
    cost = cost_of(runner, setting, state_dir)
    budget = config.max_batch_tokens or default_budget(cost)
    plan = ModelPlan(order.model, cost, budget, config.max_batch_size, runner.padded)
    return runner, Loaded(
        order.id, spec, plan, output.size, tokenizer, device.lanes, str(device), dtype
    )
