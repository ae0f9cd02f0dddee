"""Loads an encoder's model and tokenizer with transformers."""

import copy
import inspect
import sys
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from headway.checkpoints.encoder import EncoderSpec, Json
from headway.checkpoints.preprocessing import GENERIC_TOKENIZERS
from headway.checkpoints.tokenizer_files import tokenizer_settings
from headway.errors import SetupError
from headway.models.encoder.unused import check_unused, has_scoring_head
from headway.models.phrases import ASK_FOR_TRUST
from headway.models.skeleton import without_weights

transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]

NO_TOKEN = -1
NATIVE_GTE = (
    "serve a copy in transformers' format, like alibaba-nlp-community/gte-multilingual-base"
)
HALF_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16}
# sentence-transformers embeds with only the encoder of these encoder-decoders.
ENCODER_HALVES = {
    "t5": "t5.modeling_t5:T5EncoderModel",
    "mt5": "mt5.modeling_mt5:MT5EncoderModel",
    "umt5": "umt5.modeling_umt5:UMT5EncoderModel",
    "longt5": "longt5.modeling_longt5:LongT5EncoderModel",
    "switch_transformers": "switch_transformers:SwitchTransformersEncoderModel",
    "prophetnet": "prophetnet.modeling_prophetnet:ProphetNetEncoder",
    "blenderbot": "blenderbot.modeling_blenderbot:BlenderbotEncoder",
    "blenderbot-small": "blenderbot_small.modeling_blenderbot_small:BlenderbotSmallEncoder",
    "m2m_100": "m2m_100.modeling_m2m_100:M2M100Encoder",
    "pegasus": "pegasus.modeling_pegasus:PegasusEncoder",
    "pegasus_x": "pegasus_x.modeling_pegasus_x:PegasusXEncoder",
    "marian": "marian.modeling_marian:MarianEncoder",
    "t5gemma": "t5gemma.modeling_t5gemma:T5GemmaEncoderModel",
}


class Pretrained:
    """A checkpoint as transformers reads it."""

    def __init__(self, spec: EncoderSpec, config: Json, trust: bool) -> None:
        self.spec, self.config, self._trust = spec, config, trust
        self.runs_own_code = trust and bool(config.get("auto_map"))
        self.warnings: list[str] = []  # about the model that was loaded last

    @cached_property
    def tokenizer(self) -> Any:
        folder = self.spec.folder
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=self._trust)
        backend = getattr(loaded, "backend_tokenizer", None)
        if backend is None:
            raise SetupError("a tokenizer that is written in Python needs a runner of your own")
        # Finding no files at all, transformers makes a tokenizer that knows only special tokens.
        if backend.get_vocab_size() <= len(loaded.all_special_ids) + 1:
            raise SetupError(f"{folder} has no tokenizer.json")
        return loaded

    @cached_property
    def description(self) -> str:
        """The tokenizer as transformers sets it up, from whichever files the checkpoint has."""
        return str(self.tokenizer.backend_tokenizer.to_str())

    @cached_property
    def saved_dtype(self) -> torch.dtype:
        """The narrowest type that holds every weight exactly. config.json may name another."""
        found = set()
        for file in Path(self.spec.folder).glob("model*.safetensors"):
            with safe_open(file, "pt") as tensors:
                found |= {tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118
        floats = [name for name in found if "F" in name]
        return HALF_TYPES.get(floats[0], torch.float32) if len(floats) == 1 else torch.float32

    def segment_count(self, model: Any) -> int:
        """How many segments the model tells apart. If none, it takes no `token_type_ids`."""
        if "token_type_ids" not in inspect.signature(model.forward).parameters:
            return 0
        # The front reads this from the files, which may leave it to the tokenizer's class.
        named = tokenizer_settings(Path(self.spec.folder)).get("tokenizer_class")
        may_give = (
            named in GENERIC_TOKENIZERS or "token_type_ids" in self.tokenizer.model_input_names
        )
        is_given = may_give and self.spec.preprocessing.has_segments
        # XLNet has two, and its configuration does not say so.
        count = getattr(model.config, "type_vocab_size", 2 if is_given else 0) or 0
        return min(count, 2 if is_given else 1)

    def load(self, dtype: torch.dtype) -> Any:
        """On the CPU. Weights that were saved in `dtype` stay mapped from their files."""
        kind = self.config["model_type"]
        ignores_code = bool(self.config.get("auto_map")) and not self._trust
        if ignores_code and kind not in transformers.CONFIG_MAPPING:
            hint = f", or {NATIVE_GTE}" if kind == "new" else ""
            raise SetupError(f"transformers has no {kind} model; {ASK_FOR_TRUST}{hint}")
        model_class, options = self._model_class(), {"trust_remote_code": self._trust}
        if model_class.__name__ == "T5GemmaEncoderModel":  # unlike T5's, it does not set this
            options["is_encoder_decoder"] = False
        model, report = model_class.from_pretrained(
            self.spec.folder, dtype=dtype, output_loading_info=True, **options
        )
        # transformers initializes missing weights at random, and the outputs would look valid.
        needs_pooler = has_scoring_head(self.spec)
        if missing := sorted(
            k for k in report["missing_keys"] if needs_pooler or "pooler" not in k
        ):
            raise SetupError(f"the weights lack {missing[0]}" + f"; {ASK_FOR_TRUST}" * ignores_code)
        unused = check_unused(report["unexpected_keys"], self.spec, self.config, self._trust)
        self.warnings = [unused] if unused else []
        if ignores_code:
            self.warnings.append(f"using transformers' own {kind} model; {ASK_FOR_TRUST}")
        if ignores_code and self.config.get("rotary_scaling_factor"):  # Nomic's dynamic NTK
            self.warnings.append(
                "transformers ignores rotary_scaling_factor, so texts past the trained length get "
                "other vectors than from the checkpoint's own code"
            )
        if self.runs_own_code:
            restore_constants(model)
            _restore_extended_mask(model)
        model.config.use_cache = model.config.get_text_config().use_cache = False
        for module in model.modules():
            if _length_limits(module):
                module.forward = partial(_forward_on_a_copy, module)
        return model.eval().requires_grad_(False)

    def load_for_batches(self, dtype: torch.dtype) -> Any:
        model = self.load(dtype)
        settings = model.config.get_text_config()
        if getattr(settings, "pad_token_id", None) is None and has_scoring_head(self.spec):
            # A decoder's head scores the last token that is not padding, so padding must have an
            # id that no text can end with.
            settings.pad_token_id = NO_TOKEN
            model.get_input_embeddings().register_forward_pre_hook(_without_no_token)
        if self.spec.score_tokens:
            model.set_output_embeddings(
                _rows(model.get_output_embeddings(), self.spec.score_tokens)
            )
        return model

    def _model_class(self) -> Any:
        if self.spec.score_tokens:
            return transformers.AutoModelForCausalLM
        if has_scoring_head(self.spec):
            return transformers.AutoModelForSequenceClassification
        if self.spec.task == "sparse":
            return transformers.AutoModelForMaskedLM
        if (half := ENCODER_HALVES.get(self.config["model_type"])) and not self.runs_own_code:
            return resolve_name(f"transformers.models.{half}")
        return transformers.AutoModel


def padding_id(model: Any) -> int:
    return getattr(model.config.get_text_config(), "pad_token_id", None) or 0


def sliding_window(model: Any) -> int:
    """The widest that the configuration names, or 0."""
    config = model.config.get_text_config()
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    windows = [getattr(layer, "sliding_window", None) for layer in layers]
    return max((window for window in windows if isinstance(window, int)), default=0)


def longest_shared(model: Any) -> int:
    """Past this length RoPE depends on the batch's longest text, so lengths must not be mixed."""
    return min((n for each in model.modules() for n in _length_limits(each)), default=sys.maxsize)


def restore_constants(model: Any) -> None:
    """Gives a model the tensors that its constructor computes and its checkpoint does not hold.

    transformers 5 constructs a model with no data, and expects `_init_weights` to compute them
    again. Code that was written for transformers 4 does not, and gets uninitialized memory.
    """
    fresh = dict(without_weights(model).named_modules())
    saved = model.state_dict().keys()
    for path, module in model.named_modules():
        plain = {n: t for n, t in vars(module).items() if isinstance(t, Tensor) and t.is_meta}
        for name, old in (dict(module.named_buffers(recurse=False)) | plain).items():
            new = getattr(fresh.get(path), name, None)
            if f"{path}.{name}".lstrip(".") not in saved and new is not None and not new.is_meta:
                setattr(module, name, new.to(old.dtype))


def _restore_extended_mask(model: Any) -> None:
    """transformers 5 dropped this method, which GTE's code and others of its time call."""

    def extended(owner: Any, mask: Tensor, *_: object, **__: object) -> Tensor:
        if mask.ndim == 2 and getattr(owner.config, "is_decoder", False):
            mask = mask[:, None] * mask.new_ones(mask.shape[1], mask.shape[1]).tril()
        hidden = (mask[:, None] if mask.ndim == 3 else mask[:, None, None]) == 0
        return hidden.to(owner.dtype) * torch.finfo(owner.dtype).min

    for each in model.modules():
        is_model = isinstance(each, transformers.PreTrainedModel)
        if is_model and not hasattr(each, "get_extended_attention_mask"):
            each.get_extended_attention_mask = partial(extended, each)


def _length_limits(module: Any) -> list[int]:
    """For each kind of RoPE in this module that changes with the length, where it begins to."""
    if not hasattr(module, "rope_type") or not hasattr(module, "original_max_seq_len"):
        return []
    settings = module.config.rope_parameters
    kinds = [settings] if "rope_type" in settings else [s for s in settings.values() if s]
    limits = [module.original_max_seq_len for each in kinds if "dynamic" in each["rope_type"]]
    long = [each for each in kinds if each["rope_type"] == "longrope"]
    return limits + [each["original_max_position_embeddings"] for each in long]


def _forward_on_a_copy(module: nn.Module, *arguments: Any, **named: Any) -> Any:
    """Such a RoPE keeps the frequencies of its longest text, and would use them for later ones."""
    twin = copy.copy(module)
    twin._buffers = {name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)}
    return type(module).forward(twin, *arguments, **named)


def _without_no_token(_module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return arguments[0].clamp(min=0), *arguments[1:]


def _rows(head: nn.Linear, tokens: list[int]) -> nn.Linear:
    narrow = nn.Linear(head.in_features, len(tokens), head.bias is not None, device="meta")
    for name, parameter in head.named_parameters():
        setattr(narrow, name, nn.Parameter(parameter[tokens], requires_grad=False))
    return narrow
