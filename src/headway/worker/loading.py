"""Making a model ready to be scheduled."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from headway import __version__
from headway.checkpoints.decoder import DecoderSpec
from headway.checkpoints.encoder import EncoderSpec
from headway.checkpoints.reading import Spec, is_here, read
from headway.checkpoints.voice import VoiceSpec
from headway.config import ModelConfig, WorkerConfig
from headway.models.custom import CustomRunner
from headway.models.decoder.runner import DecoderRunner
from headway.models.device import Device
from headway.models.encoder.runner import EncoderRunner
from headway.models.runner import Encoder, Runner, finish
from headway.models.whole import WholeInputs
from headway.protocol.messages import STAGE_MARK, Load, Loaded, Setup
from headway.scheduling import ModelPlan
from headway.scheduling.plan import GAP_USED, MIN_BUDGET, default_budget
from headway.worker.calibration import SHORT, cost_of, warm_up
from headway.worker.room import check_room, part_left

Stages = list[tuple[ModelPlan, Runner[Any]]]  # a job starts in the first


class Loader:
    def __init__(self, order: Load, device: Device, setup: Setup) -> None:
        self._order, self._device, self._setup = order, device, setup
        self._config = ModelConfig.model_validate_json(order.config)

    def load(self) -> tuple[Stages, Loaded]:
        spec = self._order.spec
        if spec and not is_here(spec):  # the front is on another machine
            spec = read(self._config)
        if spec:
            check_room(spec, self._config, self._device, self._order.copies)
        match spec:
            case DecoderSpec() as spec:
                return self._decoder(spec)
            case VoiceSpec() as spec:
                return self._voice(spec)
            case spec:
                return self._encoder(spec)

    def _encoder(self, given: EncoderSpec | None) -> tuple[Stages, Loaded]:
        config, device = self._config, self._device
        encoder: Encoder = (
            CustomRunner(config, device) if given is None else EncoderRunner(given, config, device)
        )
        spec, tokenizer = encoder.spec, encoder.tokenizer()
        runner = WholeInputs(encoder, launches=device.is_gpu and given is not None)
        [output] = finish(encoder.run([encoder.sample(min(SHORT, spec.max_length))]))
        dtype = str(device.dtype(config.dtype)).removeprefix("torch.")
        dtype = "int8" if isinstance(encoder, EncoderRunner) and encoder.is_int8 else dtype
        traits = (spec.folder or config.source, config.runner or "default runner", spec.task, dtype)
        plan = replace(self._measure(runner, *traits), padded=encoder.padded)
        return [(plan, runner)], self._loaded(spec, plan, dtype, tokenizer, output.size)

    def _decoder(self, spec: DecoderSpec) -> tuple[Stages, Loaded]:
        decoders = self._setup.decoders + self._setup.sharers
        part = part_left(spec, self._config, self._device, self._order.copies) / max(decoders, 1)
        runner = DecoderRunner(spec, self._config, self._device, part)
        finish(runner.dummy_run(1, 1, 0))
        plan = self._measure(runner, spec.folder, runner.backend.name, runner.dtype, divisible=True)
        plan = replace(plan, step_ms=GAP_USED * self._setup.gap_ms, blocks=runner.blocks)
        loaded = self._loaded(runner.spec, plan, runner.dtype, runner.tokenizer())
        return [(plan, runner)], structs.replace(loaded, kv_token_bytes=runner.token_bytes)

    def _voice(self, spec: VoiceSpec) -> tuple[Stages, Loaded]:
        # Imported here, since they need the speech extra.
        from headway.models.speech.calibration import calibrate
        from headway.models.speech.runner import TextEncoder, Vocoder
        from headway.models.speech.sessions import Runtime
        from headway.models.speech.voice import Voice

        runtime = Runtime(self._device)
        voice = Voice(spec, self._config, runtime)
        spec, play_cost = calibrate(voice, spec, self._device.lanes)
        singer = Vocoder(voice, f"{self._order.model}{STAGE_MARK}audio")
        scorer = TextEncoder(voice, singer)
        text = self._measure(scorer, spec.file, runtime, "text", step=SHORT)
        text = replace(text, padded=True, play_cost=play_cost)
        audio = self._measure(singer, spec.file, runtime, "audio", step=SHORT)
        audio = replace(audio, name=singer.stage, padded=True)
        return [(text, scorer), (audio, singer)], self._loaded(spec, text, "float32")

    def _measure(
        self, runner: Runner[Any], *traits: object, divisible: bool = False, step: int = MIN_BUDGET
    ) -> ModelPlan:
        config = self._config
        setting = ", ".join(
            map(str, (*traits, self._device.fingerprint(), f"headway {__version__}"))
        )
        if self._device.is_gpu:
            warm_up(runner)
        cost = cost_of(runner, setting, Path(self._setup.state_dir), divisible=divisible)
        budget = config.max_batch_tokens or default_budget(cost, step)
        plan = ModelPlan(
            self._order.model, cost, budget, config.max_batch_size, divisible=divisible
        )
        own = WorkerConfig.model_validate_json(self._setup.config)
        return plan.capped(own.max_batch_tokens, own.max_batch_size)

    def _loaded(
        self,
        spec: Spec,
        plan: ModelPlan,
        dtype: str,
        tokenizer: str | None = None,
        dimensions: int = 0,
    ) -> Loaded:
        where = (self._device.lanes, str(self._device))
        return Loaded(self._order.id, spec, plan, dimensions, tokenizer, *where, dtype)
