"""Any encoder that transformers can load, on padded batches."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from greenlet import getcurrent, greenlet
from numpy.typing import NDArray
from torch import Tensor

from headway.checkpoints.encoder import EncoderSpec, Json
from headway.errors import SetupError
from headway.models.encoder.packed_batch import PackedBatch
from headway.models.runner import Steps, T
from headway.protocol.inputs import Integers

log = logging.getLogger(__name__)
transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]

ASK_FOR_TRUST = "to run the code that comes with it, pass --trust-remote-code"


class TransformersEncoder:
    padded = True

    def __init__(
        self, spec: EncoderSpec, config: Json, device: torch.device, dtype: torch.dtype, trust: bool
    ) -> None:
        self._model = _load(spec, config, dtype, trust).to(device).eval()
        settings = self._model.config
        if getattr(settings, "pad_token_id", None) is None:
            settings.pad_token_id = 0  # a decoder's scoring head finds its last token by it
        settings.use_cache = False
        self._sparse = spec.task == "sparse"
        takes = inspect.signature(self._model.forward).parameters
        self._segmented = "token_type_ids" in takes and config.get("type_vocab_size", 0) > 1
        for module in self._model.modules():
            if any(parameter.ndim == 2 for parameter in module.parameters(recurse=False)):
                module.register_forward_pre_hook(_pause_point)

    def states(self, batch: PackedBatch, *, first_only: bool) -> Steps[Tensor]:
        """For a sparse model, these are each token's logits over the vocabulary."""
        output = yield from self._forward(batch)
        padded = output.logits if self._sparse else output[0]
        if first_only:
            return padded[:, 0]  # type: ignore[no-any-return]
        rows, columns = map(batch.tensor, _filled(batch).nonzero())
        return padded[rows, columns]  # type: ignore[no-any-return]

    def logits(self, batch: PackedBatch) -> Steps[Tensor]:
        output = yield from self._forward(batch)
        return output.logits  # type: ignore[no-any-return]

    def _forward(self, batch: PackedBatch) -> Steps[Any]:
        def pad(values: Integers, filler: int = 0) -> Tensor:
            padded = np.full(filled.shape, filler)
            padded[filled] = values
            return batch.tensor(padded)

        filled = _filled(batch)
        arguments = {
            "input_ids": pad(batch.ids, self._model.config.pad_token_id),
            "attention_mask": pad(batch.ids * 0 + 1),
        }
        if self._segmented:
            arguments["token_type_ids"] = pad(batch.segments())
        return _in_steps(lambda: self._model(**arguments))


def convert_tokenizer(folder: str, trust: bool) -> str:
    """The tokenizer as transformers sets it up, from whichever files the checkpoint has."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise SetupError("a tokenizer that is written in Python needs a runner of your own")
    # Finding no files at all, transformers makes a tokenizer that knows only special tokens.
    if backend.get_vocab_size() <= len(tokenizer.all_special_ids) + 1:
        raise SetupError(f"{folder} has no tokenizer.json")
    return str(backend.to_str())


def _filled(batch: PackedBatch) -> NDArray[np.bool_]:
    """A mask of the positions in a padded batch that hold a token."""
    return np.arange(max(batch.lengths)) < np.array(batch.lengths)[:, None]


def _load(spec: EncoderSpec, config: Json, dtype: torch.dtype, trust: bool) -> Any:
    has_code = bool(config.get("auto_map")) and not trust
    if has_code and config["model_type"] not in transformers.CONFIG_MAPPING:
        raise SetupError(f"transformers has no {config['model_type']} model; {ASK_FOR_TRUST}")
    model, report = _auto_class(spec, config).from_pretrained(
        spec.folder, dtype=dtype, trust_remote_code=trust, output_loading_info=True
    )
    # transformers initializes missing weights at random, and the outputs would look valid.
    missing = sorted(k for k in report["missing_keys"] if spec.labels or "pooler" not in k)
    if missing:
        raise SetupError(f"the weights lack {missing[0]}" + (f"; {ASK_FOR_TRUST}" * has_code))
    if has_code:
        log.warning("using transformers' own %s model; %s", config["model_type"], ASK_FOR_TRUST)
    return model


def _auto_class(spec: EncoderSpec, config: Json) -> Any:
    if spec.labels:
        return transformers.AutoModelForSequenceClassification
    if spec.task == "sparse":
        return transformers.AutoModelForMaskedLM
    if config["model_type"] in ("t5", "mt5", "umt5"):  # the encoder alone
        return transformers.AutoModelForTextEncoding
    return transformers.AutoModel


def _in_steps(forward: Callable[[], T]) -> Steps[T]:
    """A forward pass cannot yield, so it runs in a greenlet, and layer hooks switch out of it."""
    computation = greenlet(forward)
    result: T = computation.switch()
    while not computation.dead:
        yield
        result = computation.switch()
    return result


def _pause_point(*_: object) -> None:
    if (caller := getcurrent().parent) is not None:
        caller.switch()
