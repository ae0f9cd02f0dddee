"""Headway's attention, behind transformers' attention interface, for texts packed in one row."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from headway.kernels import cpu
from headway.kernels.operands import UNBOUNDED, Window
from headway.models.pausing import pause_point
from headway.models.self_check import UnsupportedPath

NAME = "headway_packed"  # it has no mask function, so transformers makes no mask
LONG_ATTENTION = 2**32  # tokens² × width; past it a CPU takes a few heads at a time, and may pause
# Arguments that models hand down to every layer, and that do not change attention.
IRRELEVANT = {
    *("position_ids", "cache_position", "token_type_ids", "use_cache", "deterministic", "dropout"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
}


class AttentionShape(NamedTuple):
    heads: int
    size: int
    window: Window


@dataclass(slots=True)
class PackedPass:
    """The state of one forward pass."""

    attend: Callable[..., Tensor]  # takes `qkv` and `window`
    tokens: int
    kept: Tensor | None = None  # the tokens whose outputs are read, if not all are
    layers: int = 0  # how many times the model attends
    attended: list[AttentionShape] = field(default_factory=list)

    def needed(self, x: Tensor) -> Tensor | None:
        """Which of its rows still matter. After the last attention, no token affects another."""
        is_in_order = x.shape[:-1] == (1, self.tokens)  # unlike the rows that an expert gets
        return self.kept if is_in_order and len(self.attended) == self.layers else None


current_pass: ContextVar[PackedPass] = ContextVar("current_pass")


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, size), and returns (1, tokens, heads, size)."""
    state, (rows, heads, tokens, size) = current_pass.get(), query.shape
    others["attention_mask"] = attention_mask
    if unknown := [name for name in others.keys() - IRRELEVANT if others[name] is not None]:
        raise UnsupportedPath(f"its attention takes {min(unknown)}")
    if (rows, tokens, tokens, size) != (1, state.tokens, *value.shape[2:]):
        raise UnsupportedPath("its attention does not have one query, key and value for each token")
    reach = sliding_window - 1 if sliding_window else UNBOUNDED.before  # it counts the query too
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    window = Window(reach, 0 if is_causal else reach)
    qkv = query.new_empty(tokens, 3, heads, size)
    for place, part in enumerate((query, key, value)):  # grouped keys are repeated
        qkv[:, place].view(tokens, part.shape[1], -1, size).copy_(
            part[0].transpose(0, 1)[:, :, None]
        )
    if scaling is not None and scaling != size**-0.5:
        qkv[:, 0] *= scaling * size**0.5
    state.attended.append(AttentionShape(heads, size, window))
    is_long = query.is_cpu and tokens**2 * heads * size > LONG_ATTENTION
    parts = []
    for part in qkv.split_with_sizes(_head_groups(heads) if is_long else [heads], dim=2):
        if is_long:
            pause_point()
        parts.append(state.attend(part.contiguous(), window=window))
    attended = torch.cat(parts, 1) if is_long else parts[0]
    return attended.view(1, tokens, heads, size), None


def _head_groups(heads: int) -> list[int]:
    """A head for each of the kernel's threads."""
    step = cpu.thread_count()
    return [min(step, heads - first) for first in range(0, heads, step)]


transformers.AttentionInterface.register(NAME, _attend)
