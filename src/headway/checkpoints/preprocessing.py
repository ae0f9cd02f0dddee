"""Reads how sentence-transformers turns an encoder's texts into tokens."""

import logging
import re

from msgspec import Struct, field

from headway.checkpoints.files import Json
from headway.checkpoints.modules import Pipeline
from headway.checkpoints.tokenizer_files import (
    chat_templates,
    special_tokens,
    tokenizer_settings,
    truncation_side,
)
from headway.config import ModelConfig
from headway.errors import SetupError

log = logging.getLogger(__name__)

# Settings that are heeded, or that cannot change an output.
MODULE_KEYS = {
    *("transformer_task", "modality_config", "module_output_name", "processing_kwargs"),
    *("max_seq_length", "query_length", "document_length", "do_lower_case", "unpad_inputs"),
    *("model_args", "tokenizer_args", "config_args", "backend"),
    *("model_kwargs", "processor_kwargs", "config_kwargs"),
}
LOADING_KEYS = {"trust_remote_code", "attn_implementation", "dtype", "torch_dtype", "use_cache"}
TOKENIZER_KEYS = {
    *("model_max_length", "truncation_side", "padding_side", "split_special_tokens"),
    *("model_input_names", "chat_template", "use_fast"),
}
SIZE_KEYS = {"max_length", "truncation", "padding", "return_tensors"}
CALL_KEYS = SIZE_KEYS | {
    *("add_special_tokens", "split_special_tokens", "return_token_type_ids", "padding_side"),
    *("pad_to_multiple_of", "return_attention_mask", "logits_to_keep"),
}
# In transformers 5, these give a model no token types.
GENERIC_TOKENIZERS = ("PreTrainedTokenizerFast", "TokenizersBackend")
ROLES = ("query", "document")  # of a pair's messages
FLAT_MESSAGES = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")
PARTS = re.compile(r"""content\[0\]|\.type|['"]type['"]|message\.content\[""")
# The prompt that Qwen3-Reranker was trained on. Its original checkpoints give it only in a README.
QWEN3_RERANKER = (
    "{% set task = messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' %}"
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ task }}\n<Query>: {{ messages[-2].content }}\n"
    "<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


class MessageTemplate(Struct, frozen=True):
    """A chat template that an encoder's inputs go through."""

    source: str
    variables: Json
    has_parts: bool = False  # a message's content is a list of typed parts, and not a string
    restores_suffix: bool = True  # what follows the texts survives truncation
    adds_special_tokens: bool = False  # as a multimodal processor does, unless the template has


class Preprocessing(Struct, frozen=True):
    template: MessageTemplate | None = None
    keep_end: bool = False
    cut_first: int | None = None  # the text of a pair to truncate; None: the longer
    adds_special_tokens: bool = True
    splits_special_tokens: bool = False
    has_segments: bool = True  # whether the model is told which text of a pair a token is from
    # The limits of "query", "document" and "" (any other input), if they differ.
    task_lengths: dict[str, int] = field(default_factory=dict)


class TextSettings:
    """The transformer module's settings, merged with its tokenizer's."""

    def __init__(self, pipeline: Pipeline, config: Json, options: ModelConfig) -> None:
        self._folder, self._module = pipeline.folder, pipeline.settings
        self._config, self._options = config, options
        self._overrides = self._arguments("tokenizer_args", "processor_kwargs")
        self.tokenizer = tokenizer_settings(self._folder) | self._overrides
        groups = self._module.get("processing_kwargs") or {}
        common, text = groups.get("common") or {}, groups.get("text") or {}
        self._message = (self._module.get("modality_config") or {}).get("message")
        self._chat = groups.get("chat_template") or {}
        sizes = {key: value for key, value in self._chat.items() if key in SIZE_KEYS}
        text = {"truncation": "longest_first"} | text
        self._call: Json = common | text | sizes if self._message else text | common
        self._check()

    def stated_length(self, task: str) -> int | None:
        """The length that the module sets, if it does. The tokenizer's is only a default."""
        own = self._overrides.get("model_max_length") or self._module.get("max_seq_length")
        length: int | None = self._call.get("max_length") or self._module.get(f"{task}_length")
        return length or own

    @property
    def truncates(self) -> bool:
        return self._call["truncation"] not in (False, "do_not_truncate")

    def preprocessing(self, lengths: dict[str, int], *, scores: bool) -> Preprocessing:
        call, tokenizer = self._call, self.tokenizer
        is_generic = tokenizer.get("tokenizer_class") in GENERIC_TOKENIZERS
        inputs = tokenizer.get("model_input_names") or ([] if is_generic else ["token_type_ids"])
        segments = call.get("return_token_type_ids")
        return Preprocessing(
            self._template(scores),
            keep_end=truncation_side(self._folder, tokenizer) == "left",
            cut_first={"only_first": 0, "only_second": 1}.get(call["truncation"]),
            adds_special_tokens=call.get("add_special_tokens", True),
            splits_special_tokens=bool((tokenizer | call).get("split_special_tokens")),
            has_segments="token_type_ids" in inputs if segments is None else segments,
            task_lengths=lengths if len(set(lengths.values())) > 1 else {},
        )

    def _template(self, scores: bool) -> MessageTemplate | None:
        source = self._template_source(scores)
        if source is None:
            return None
        if self._chat.get("continue_final_message"):
            raise SetupError("its processing_kwargs set continue_final_message, which is not read")
        layout = (self._message or {}).get("format", "auto")
        if layout == "auto" or source in (self._options.chat_template, QWEN3_RERANKER):
            is_flat = self._config["model_type"] in FLAT_MESSAGES or not PARTS.search(source)
            layout = "flat" if is_flat else "structured"
        variables: Json = {"add_generation_prompt": False, "tools": None, "documents": None}
        variables |= special_tokens(self.tokenizer) | self._chat
        has_processor = "processor_class" in self.tokenizer or "text_config" in self._config
        return MessageTemplate(
            source,
            variables,
            has_parts=layout == "structured",
            restores_suffix=self._chat.get("restore_suffix", True),
            adds_special_tokens=has_processor and self._call.get("add_special_tokens", True),
        )

    def _template_source(self, scores: bool) -> str | None:
        templates, options = chat_templates(self._folder, self.tokenizer), self._options
        chosen = self._chat.get("chat_template") or self._overrides.get("chat_template")
        source = templates.get(chosen, chosen) if chosen else templates.get("default")
        if options.task == "rerank" and options.chat_template:
            return options.chat_template
        if self._message:
            if source is None:
                raise SetupError("its modality_config takes messages, and it has no chat template")
            return source
        if self._module:  # saved to take plain text
            return None
        if scores and source and all(re.search(f"['\"]{role}['\"]", source) for role in ROLES):
            return source
        if options.task == "rerank" and self._config["model_type"] == "qwen3":
            return QWEN3_RERANKER
        if source:
            log.info("%s is given plain text, without its chat template", options.source)
        return None

    def _arguments(self, older: str, newer: str) -> Json:
        return self._module.get(older) or self._module.get(newer) or {}

    def _check(self) -> None:
        changes = {
            "config_kwargs": (self._arguments("config_args", "config_kwargs"), self._config, set()),
            "processor_kwargs": (self._overrides, tokenizer_settings(self._folder), TOKENIZER_KEYS),
        }
        for name, (given, saved, heeded) in changes.items():
            for key in sorted(given.keys() - LOADING_KEYS - heeded):
                if given[key] != saved.get(key):
                    file = "tokenizer_config.json" if heeded else "config.json"
                    raise SetupError(f"its {name} change {key}; set that in {file} instead")
        for key in ("query_expansion", "tokenizer_name_or_path"):
            if self._module.get(key):
                raise SetupError(f"its transformer module sets {key}, which is not supported")
        model = self._arguments("model_args", "model_kwargs")
        ignored = [key for key in self._module.keys() - MODULE_KEYS if self._module[key]]
        ignored += [f"model_kwargs.{key}" for key in model.keys() - LOADING_KEYS]
        ignored += [f"processing_kwargs.{key}" for key in self._call.keys() - CALL_KEYS]
        if self._call.get("padding") == "max_length":
            ignored.append("processing_kwargs.padding")
        warn_of_ignored(self._options, ignored)


def warn_of_ignored(options: ModelConfig, names: list[str]) -> None:
    if names:
        listed = ", ".join(sorted(names))
        log.warning("%s has settings that Headway ignores: %s", options.source, listed)
