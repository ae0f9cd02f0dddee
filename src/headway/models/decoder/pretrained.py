"""Builds transformers' model of a decoder checkpoint, with its matrices still unread."""

import copy
import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from headway.checkpoints.files import read_json
from headway.checkpoints.registry import DECODERS
from headway.errors import SetupError, one_line
from headway.models.decoder.deferred import deferred_state
from headway.models.phrases import ASK_FOR_TRUST, listed
from headway.models.skeleton import without_weights
from headway.models.weights import Weights

log = logging.getLogger(__name__)
transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]

POSITIONS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "context_length")
DEFAULT_CONTEXT = 8192  # of a model that names no limit


class PretrainedDecoder:
    """A checkpoint as transformers reads it. `context` is the one that was asked for, if any."""

    def __init__(self, folder: Path, weights: Weights, trust: bool, context: int | None) -> None:
        self._folder, self._weights, settings = folder, weights, read_json(folder / "config.json")
        self._code = (settings.get("auto_map") or {}).get("AutoModelForCausalLM")
        self._runs_code, kind = bool(trust and self._code), settings.get("model_type")
        if not self._runs_code and kind not in transformers.CONFIG_MAPPING:
            advice = ASK_FOR_TRUST if self._code else "a newer version may"
            raise SetupError(f"transformers {transformers.__version__} has no {kind}; {advice}")
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        except Exception as error:
            raise SetupError(f"transformers cannot read config.json: {one_line(error)}") from None
        self.config, self.text_config = config, config.get_text_config(decoder=True)
        for each in (config, self.text_config):
            vars(each).pop("quantization_config", None)  # `Weights` has decoded the format
        if kind in DECODERS and "lm_head.weight" not in weights:
            config.tie_word_embeddings = True  # as the tuned path takes it
        self.max_length = self._max_length(context)
        # Both are known once a model has been built.
        self.unused: Collection[str] = ()
        self.skipped: Collection[str] = ()  # unused, as the model's class expects

    def model(self, attention: str, dtype: torch.dtype = torch.float32) -> Any:
        """A new model on the CPU, in which every matrix is `Deferred`."""
        model, found = self._model_class().from_pretrained(
            None,
            config=copy.deepcopy(self.config),
            state_dict=deferred_state(self._weights),
            dtype=dtype,
            attn_implementation=attention,
            experts_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are named below
        )
        if missing := found["missing_keys"]:
            raise SetupError(f"the weights in {self._folder} lack {listed(missing)}")
        if mismatched := [name for name, *_ in found["mismatched_keys"]]:
            raise SetupError(f"config.json gives other shapes to {listed(mismatched)}")
        # GPTQ gives every layer a bias of zeros. transformers may have renamed a name's start.
        biases = [
            n for n in self._weights.entries if n.endswith(".bias") and found["unexpected_keys"]
        ]
        zeros = {_ending(name) for name in biases if not self._weights.stored(name).any()}
        self.unused = [name for name in found["unexpected_keys"] if _ending(name) not in zeros]
        self.skipped = _skipped(model, self._weights.entries)
        if self._runs_code:
            _restore_buffers(model)
        return model.eval().requires_grad_(False)

    def _model_class(self) -> Any:
        if self._runs_code:
            return get_class_from_dynamic_module(str(self._code), self._folder)
        name = (self.config.architectures or [""])[0]
        named = getattr(transformers, name, None)
        if named and named.can_generate() and isinstance(self.config, named.config_class):
            return named
        for classes in ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_FOR_CAUSAL_LM_MAPPING"):
            if type(self.config) in (mapping := getattr(transformers, classes)):
                return mapping[type(self.config)]
        raise SetupError(f"transformers {transformers.__version__} cannot generate with a {name}")

    def _max_length(self, context: int | None) -> int:
        given = (getattr(self.text_config, name, None) for name in POSITIONS)
        usual = most = next((each for each in given if each and each > 0), None)
        if usual is None or most is None:
            return context or DEFAULT_CONTEXT
        for rope in _rope_settings(self.text_config):
            original = rope.get("original_max_position_embeddings") or usual
            if rope.get("rope_type") == "yarn" and rope.get("factor"):
                most = max(most, int(original * rope["factor"]))
            elif rope.get("rope_type") == "longrope" and original < most:
                usual = original
                self._fix_longrope(rope, original, context or original)
        if context and context > most:
            raise SetupError(f"max_context_tokens is {context}, and the model has {most} positions")
        return int(context or usual)

    def _fix_longrope(self, rope: dict[str, Any], original: int, context: int) -> None:
        """LongRoPE changes its frequencies with a sequence's length, which cached keys cannot."""
        if context <= original:
            note = "%s has a context of %d tokens; max_context_tokens can raise it, with LongRoPE"
            log.info(note, self._folder, context)
            return
        for name in ("factor", "mscale"):
            if f"long_{name}" in rope:
                rope[f"short_{name}"] = rope[f"long_{name}"]
        note = "%s uses LongRoPE's long factors throughout, and transformers only past %d tokens"
        log.warning(note, self._folder, original)


def _ending(name: str) -> str:
    return ".".join(name.split(".")[-4:])


def _skipped(model: Any, names: Collection[str]) -> list[str]:
    """transformers leaves these out of its report. Its patterns may match loaded weights too."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    loaded = {key.removeprefix(f"{model.base_model_prefix}.") for key in model.state_dict()}
    return [
        name
        for name in names
        if any(re.search(pattern, name) for pattern in patterns)
        and name.removeprefix(f"{model.base_model_prefix}.") not in loaded
    ]


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    """One for the model, or one for each type of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [each for each in (settings, *settings.values()) if isinstance(each, dict)]


def _restore_buffers(model: Any) -> None:
    """transformers 5 leaves the buffers that a checkpoint's own code computes uninitialized."""
    for name, module in without_weights(model).named_modules():
        for buffer in module._non_persistent_buffers_set:
            model.get_submodule(name)._buffers[buffer] = module._buffers[buffer]
