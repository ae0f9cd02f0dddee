"""Detects which kind of model a source is, and reads its spec."""

import logging
from pathlib import Path

from headway.checkpoints.adapter import refuse_as_source
from headway.checkpoints.decoder import DecoderSpec, generates, read_decoder_spec
from headway.checkpoints.encoder import EncoderSpec, read_spec
from headway.checkpoints.gguf import is_gguf
from headway.checkpoints.hub import fetch, plain_config
from headway.checkpoints.modality import check_folder, check_source, check_weights
from headway.checkpoints.voice import VoiceSpec, is_voice, read_voice
from headway.config import ModelConfig
from headway.errors import SetupError

log = logging.getLogger(__name__)

Spec = EncoderSpec | DecoderSpec | VoiceSpec


def read(config: ModelConfig) -> Spec | None:
    if config.source is None or config.has_own_runner:
        return None
    if is_voice(config.source):
        return read_voice(config.source)
    if is_gguf(config.source):
        if config.pooling or config.task:
            raise SetupError("a GGUF file is served only to generate text; set no pooling or task")
        return read_decoder_spec(fetch(config.source, with_code=False), config)
    check_source(config.source)
    folder = fetch(config.source, with_code=config.trust_remote_code)
    refuse_as_source(folder, config.source)
    check_folder(folder)
    if config.task == "rerank" or not generates(plain_config(folder), config):
        spec = read_spec(folder, config)
        check_weights(Path(spec.folder))
        return spec
    check_weights(folder)
    if "rerank" in Path(config.source).name.lower():
        log.warning('%s generates text; to rerank with it, set task = "rerank"', config.source)
    return read_decoder_spec(folder, config)
