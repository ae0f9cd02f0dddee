"""Runs transformers' model once on a few tokens, and records what each of its modules does.

Linear layers and attention answer with noise. So no matrix is read, and the values span enough
magnitudes to show any clamp or epsilon, which real text would reach only now and then.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from transformers import AttentionInterface, AttentionMaskInterface

from headway.kernels.operands import Heads
from headway.models.decoder.modules import is_experts, is_linear, matrix_of
from headway.models.self_check import UnsupportedPath

SURVEY = "headway_survey"
TOKENS = 7
PAGED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
# Arguments of transformers' attention functions that do not change the result.
INERT = {"dropout", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
HEEDED = {"scaling", "sliding_window", "softcap", "s_aux", "sinks", "is_causal"}

Key = int | str  # of an argument: its place, or its name


class ModuleCall(NamedTuple):
    arguments: dict[Key, Any]
    output: Any


class AttentionCall(NamedTuple):
    """Each tensor is (tokens, heads, size)."""

    module: str
    heads: Heads
    q: Tensor
    k: Tensor
    v: Tensor
    output: Tensor


class MaskRule(NamedTuple):
    """Stands in for a mask. A model that computes with its mask fails on this, as it should."""

    sees: Callable[..., Tensor]


class AllText(TorchFunctionMode):
    """A multimodal mask looks up each token's kind. Those past the survey's are text as well."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and args[0].shape == (1, TOKENS):
            args = (
                args[0],
                pytree.tree_map_only(Tensor, lambda at: at.clamp(max=TOKENS - 1), args[1]),
            )
        return func(*args, **kwargs or {})


@dataclass
class Survey:
    model: Any
    max_length: int
    calls: dict[str, list[ModuleCall]] = field(default_factory=lambda: defaultdict(list))
    attentions: list[AttentionCall] = field(default_factory=list)  # in the order of the calls
    _generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))
    _windows: dict[Callable[..., Tensor], int] = field(default_factory=dict)

    def run(self) -> None:
        """The model is of no use afterwards."""
        kinds = set(getattr(self.model.config.get_text_config(), "layer_types", None) or ())
        if others := kinds - PAGED_LAYERS:
            raise UnsupportedPath(f"it has {' and '.join(sorted(others))} layers")
        for name, module in self.model.named_modules():
            module.headway_attend = partial(self._attend, name)
            module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
            module.register_forward_hook(partial(self._leave, name))
            if is_linear(module):
                module.forward = partial(self._answer, len(matrix_of(module)))
            elif is_experts(module):
                module.forward = lambda x, *_, **__: self.noise(*x.shape)
            elif isinstance(module, nn.Conv1d):
                module.register_forward_pre_hook(_refuse_convolution)
        # Far positions show scales that grow with the position. Given a padding mask, transformers
        # does not take the gaps between them for the ends of packed sequences.
        positions = torch.linspace(0, self.max_length - 1, TOKENS).long()[None]
        ids, mask = torch.arange(5, 5 + TOKENS)[None], torch.ones_like(positions)
        try:
            self.model(input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False)
        except (TypeError, AttributeError) as error:
            if MaskRule.__name__ not in str(error):
                raise
            raise UnsupportedPath("its own code applies its mask") from None
        if not self.attentions:
            raise UnsupportedPath("it does not use transformers' attention interface")

    def noise(self, *shape: int) -> Tensor:
        """With heavy tails, and a magnitude for each token."""
        values = torch.randn(shape, generator=self._generator) ** 3
        if TOKENS not in shape[:-1]:
            return values
        later = len(shape) - shape.index(TOKENS) - 1
        return values * torch.logspace(-3, 3, TOKENS).view(-1, *[1] * later)

    def _answer(self, columns: int, x: Tensor) -> Tensor:
        return self.noise(*x.shape[:-1], columns)

    def _enter(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        self.calls[name].append(ModuleCall(_copied(dict(enumerate(args)) | kwargs), None))

    def _leave(self, name: str, _: nn.Module, __: Any, output: Any) -> None:
        self.calls[name][-1] = self.calls[name][-1]._replace(output=_copied(output))

    def _attend(
        self, name: str, q: Tensor, k: Tensor, v: Tensor, mask: Any, given: dict[str, Any]
    ) -> Tensor:
        given = {key: each for key, each in given.items() if each is not None and each is not False}
        if unknown := given.keys() - INERT - HEEDED:
            raise UnsupportedPath(f"its attention takes {', '.join(sorted(unknown))}")
        if any(each.shape[::2] != (1, TOKENS) for each in (q, k, v)) or k.shape[1] != v.shape[1]:
            raise UnsupportedPath("its attention does not have one key and value for each token")
        if not isinstance(mask, MaskRule):
            raise UnsupportedPath("it does not use transformers' causal masks")
        if mask.sees not in self._windows:
            with AllText():
                self._windows[mask.sees] = _window(mask, self.max_length)
        sinks = given.get("s_aux", given.get("sinks"))
        heads = Heads(
            q.shape[1],
            k.shape[1],
            max(q.shape[3], v.shape[3]),  # the narrower is padded with zeros
            self._windows[mask.sees],
            scale=float(given.get("scaling", q.shape[3] ** -0.5)),
            softcap=given.get("softcap", 0),
            sinks=None if sinks is None else sinks.flatten().float().clone(),
        )
        output = self.noise(1, TOKENS, heads.queries, v.shape[3])
        q, k, v = (each[0].transpose(0, 1).clone() for each in (q, k, v))
        self.attentions.append(AttentionCall(name, heads, q, k, v, output[0].clone()))
        return output


def _window(mask: MaskRule, max_length: int) -> int:
    """Read from the mask over the whole context, since a probe is shorter than most windows."""
    zero, keys = torch.tensor(0), torch.arange(max_length)
    window = int(mask.sees(zero, zero, keys[-1], keys).sum())
    places = {0, 1, window - 1, window, window + 1, max_length // 3, max_length - 2, max_length - 1}
    for query in keys[[each for each in places if 0 <= each < max_length]]:
        sliding = (keys <= query) & (keys > query - window)
        if not torch.equal(mask.sees(zero, zero, query, keys).expand_as(keys), sliding):
            raise UnsupportedPath("its mask is neither causal nor a sliding window")
    return window


def _copied(value: Any) -> Any:
    """A model may go on to change a tensor in place."""
    return pytree.tree_map_only(Tensor, torch.clone, value)


def _refuse_convolution(*_: object) -> None:
    raise UnsupportedPath("it has convolutions over its tokens")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **given: Any
) -> tuple[Tensor, None]:
    return module.headway_attend(query, key, value, attention_mask, given), None


AttentionInterface.register(SURVEY, _attention)
AttentionMaskInterface.register(SURVEY, lambda *_, mask_function, **__: MaskRule(mask_function))
