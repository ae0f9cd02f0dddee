"""What an upstream's calls cost. It cannot be rehearsed, so a guess is corrected as they end."""

from dataclasses import astuple, replace

from headway.checkpoints.encoder import ModelKind
from headway.config import ModelConfig
from headway.scheduling import Batch, CostModel, ModelPlan

BATCH_TOKENS = 2048
BANDS = 1  # lengths are only estimates, and a call costs more than a batch does here
# Times here are for a token of the prompt. One of the answer takes about so many times as long.
OUTPUT_WEIGHT, TYPICAL_OUTPUT, LONGEST_PRICED = 50, 256, 65_536
GUESSES: dict[ModelKind, CostModel] = {
    "embed": CostModel(10, 0.1, 1e-6),
    "rerank": CostModel(10, 0.1, 1e-6),
    "generate": CostModel(50, 0.4, 1e-9),
    "speak": CostModel(100, 10, 1e-6),
}
EARLY_CALLS = 16


def plans(config: ModelConfig) -> dict[str, ModelPlan]:
    budget, rows = config.max_batch_tokens or BATCH_TOKENS, config.max_batch_size
    costs = {task: replace(guess) for task, guess in GUESSES.items()}
    return {
        "embed": ModelPlan("embed", costs["embed"], budget, rows, padded=True, bands=BANDS),
        "rerank": ModelPlan("rerank", costs["rerank"], budget, rows),
        "generate": ModelPlan("generate", costs["generate"], LONGEST_PRICED, 1),
        "speak": ModelPlan("speak", costs["speak"], LONGEST_PRICED, 1),
    }


def generation_size(prompt_tokens: int, max_tokens: int | None) -> int:
    output = min(max_tokens or TYPICAL_OUTPUT, TYPICAL_OUTPUT)
    return min(prompt_tokens + OUTPUT_WEIGHT * output, LONGEST_PRICED)


def rescale(cost: CostModel, batch: Batch, measured_ms: float, calls: int) -> None:
    """The guess may be out a hundredfold, which the scheduler's own learning is slow to mend."""
    if calls <= EARLY_CALLS:
        ratio = max(measured_ms, 0.1) / cost.predict_ms(batch.tokens, batch.attention)
        scaled = [term * ratio ** (1 / (calls + 1)) for term in astuple(cost)]
        cost.fixed_ms, cost.token_ms, cost.pair_ms = scaled
