"""Making a model ready to be scheduled."""

from pathlib import Path

from headway import __version__
from headway.config import ModelConfig
from headway.runners import Runner
from headway.runners.device import Device
from headway.runners.encoder.runner import EncoderRunner
from headway.scheduling import ModelPlan
from headway.scheduling.plan import default_budget
from headway.worker.calibration import cost_of
from headway.worker.messages import Load, Loaded


def load_model(order: Load, device: Device, state_dir: Path) -> tuple[Runner, Loaded]:
    config = ModelConfig.model_validate_json(order.config)
    dtype = device.dtype(config.dtype)
    dtype_name = str(dtype).removeprefix("torch.")
    runner = EncoderRunner(order.spec, device.torch_device, dtype)
    setting = f"{order.spec.folder}, {dtype_name}, {device.fingerprint()}, headway {__version__}"
    cost = cost_of(runner, setting, state_dir)
    budget = config.max_batch_tokens or default_budget(cost)
    plan = ModelPlan(order.model, cost, budget, config.max_batch_size, runner.padded)
    return runner, Loaded(order.id, plan, device.lanes, str(device), dtype_name)
