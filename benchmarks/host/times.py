"""Round figures for the time that an H100 takes. They are assumed, and were not measured."""

STEP_MS, SEQUENCE_MS, PROMPT_TOKEN_MS = 7, 0.05, 0.022  # an 8B decoder in bfloat16
SHORT_TEXTS_PER_S, SHORT_TEXT_TOKENS, DIMENSIONS = 20_000, 15, 384  # a small encoder
AUDIO_S_PER_S = 3000  # a Piper voice


def step_s(sequences, prompt_tokens=0):
    return (STEP_MS + SEQUENCE_MS * sequences + PROMPT_TOKEN_MS * prompt_tokens) / 1000


def encoder_s(tokens):
    return tokens / SHORT_TEXT_TOKENS / SHORT_TEXTS_PER_S
