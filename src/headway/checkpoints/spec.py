"""Detects which kind of model a source is, and reads its spec."""

from headway.checkpoints.decoder import DecoderSpec, generates, read_decoder_spec
from headway.checkpoints.encoder import EncoderSpec, read_spec
from headway.checkpoints.hub import fetch, plain_config
from headway.checkpoints.voice import VoiceSpec, is_voice, read_voice
from headway.config import ModelConfig

Spec = EncoderSpec | DecoderSpec | VoiceSpec


def read(config: ModelConfig) -> Spec | None:
    if config.source is None or config.has_own_runner:
        return None
    if is_voice(config.source):
        return read_voice(config.source)
    folder = fetch(config.source, with_code=config.trust_remote_code)
    if generates(plain_config(folder), config):
        return read_decoder_spec(folder, config)
    return read_spec(folder, config)
