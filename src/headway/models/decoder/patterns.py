"""Finds the modules that Headway's fused kernels can replace, by what they did in a survey.

No module is known by its name or class. One that does anything more than a pattern is left alone.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headway.kernels.operands import Heads
from headway.models.decoder.modules import is_linear
from headway.models.decoder.survey import TOKENS, AttentionCall, Key, ModuleCall, Survey

TOLERANCE = 2e-5  # of a row's largest value


class RmsNormPattern(NamedTuple):
    weight: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, self.epsilon)


class CallForm(NamedTuple):
    """How a module is called, and how it answers."""

    states: Key
    extras: int | None  # how many Nones follow the states in its result; None if it is no tuple
    rotation: Key | None = None  # the argument with RoPE's cosines and sines


class MlpPattern(NamedTuple):
    """A SiLU-gated MLP."""

    form: CallForm
    gate_up: list[str]
    down: str


class AttentionPattern(NamedTuple):
    """Projections, optional norms of each head, optional RoPE, attention, and a projection."""

    form: CallForm
    qkv: list[str]
    out: str
    heads: Heads


class LayerPattern(NamedTuple):
    """Attention and then an MLP, each after a norm and added to the residual stream."""

    form: CallForm
    attention: str
    mlp: str
    norms: tuple[RmsNormPattern, RmsNormPattern]


@dataclass(frozen=True)
class Observed:
    """A module that was called once, from states to states."""

    name: str
    form: CallForm
    x: Tensor
    y: Tensor
    arguments: dict[Key, Any]


class Patterns:
    """Each dict is by module name."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        once = {name: calls[0] for name, calls in survey.calls.items() if len(calls) == 1}
        self._seen = {n: seen for n, call in once.items() if (seen := _observed(n, call))}
        self._children: dict[str, list[str]] = {}
        for name in survey.calls:
            self._children.setdefault(name.rpartition(".")[0], []).append(name)
        modules = list(self._seen.values())
        self.norms = {each.name: found for each in modules if (found := self._norm(each))}
        self.mlps = {each.name: mlp for each in modules if (mlp := self._mlp(each))}
        callers = [call.module for call in survey.attentions]
        self.attentions = {
            call.module: attention
            for call in survey.attentions
            if callers.count(call.module) == 1 and (attention := self._attention(call))
        }
        self.layers = {each.name: layer for each in modules if (layer := self._layer(each))}

    def _norm(self, seen: Observed) -> RmsNormPattern | None:
        module, x = self._survey.model.get_submodule(seen.name), seen.x
        epsilons = [each for each in vars(module).values() if type(each) is float and each < 1]
        is_simple = len(seen.arguments) == 1 and seen.name not in self._children
        if not epsilons or not is_simple or x.shape != seen.y.shape or seen.form.extras is not None:
            return None
        weight = module.forward(torch.full_like(x, 2**16)).flatten(0, -2)[0].clone()
        x = self._survey.noise(*x.shape)
        expected = module.forward(x.clone())
        forms = (RmsNormPattern(weight, epsilon) for epsilon in epsilons)
        pairs = [(x, expected), (seen.x, seen.y)]
        return next((norm for norm in forms if all(_same(norm(a), b) for a, b in pairs)), None)

    def _mlp(self, seen: Observed) -> MlpPattern | None:
        for inputs, down in self._projections(seen, most=2):
            gate, up = torch.cat([each.y for each in inputs], -1).tensor_split(2, -1)
            if gate.shape == up.shape and _same(functional.silu(gate) * up, down.x):
                return MlpPattern(seen.form, [each.name for each in inputs], down.name)
        return None

    def _attention(self, call: AttentionCall) -> AttentionPattern | None:
        seen, heads = self._seen.get(call.module), call.heads
        if seen is None or call.q.shape[2] != call.v.shape[2]:
            return None
        own = [self.norms.get(name) for name in self._children.get(seen.name, ())]
        own = [norm for norm in own if norm and len(norm.weight) == heads.size]
        pairs = [(a, b) for a, b in permutations(own, 2) if a and b and a.epsilon == b.epsilon]
        rotations = [key for key, each in seen.arguments.items() if _is_rotation(each, heads.size)]
        sizes = [heads.queries, heads.keys, heads.keys]
        for inputs, out in self._projections(seen, most=3):
            qkv = torch.cat([each.y for each in inputs], -1)
            if qkv.shape != (1, TOKENS, sum(sizes) * heads.size):
                continue
            q, k, v = qkv.view(TOKENS, -1, heads.size).split_with_sizes(sizes, 1)
            if not (_same(v, call.v) and _same(call.output.flatten(1)[None], out.x)):
                continue
            for norms, key in product([None, *pairs], [*rotations, None]):
                both = (norms[0](q), norms[1](k)) if norms else (q, k)
                rotated = [x if key is None else _rotated(x, *seen.arguments[key]) for x in both]
                if all(map(_same, rotated, (call.q, call.k))):
                    if norms:
                        weights = torch.stack([each.weight for each in norms])
                        heads = replace(heads, norms=weights, epsilon=norms[0].epsilon)
                    form = seen.form._replace(rotation=key)
                    return AttentionPattern(form, [each.name for each in inputs], out.name, heads)
        return None

    def _layer(self, seen: Observed) -> LayerPattern | None:
        names = self._children.get(seen.name, [])
        kinds: list[Container[str]] = [self.norms, self.attentions, self.norms, self.mlps]
        parts = [name for name in names if any(name in kind for kind in kinds)]
        if len(parts) != len(kinds) or any(n not in k for n, k in zip(parts, kinds, strict=True)):
            return None
        first, attention, second, mlp = (self._seen[name] for name in parts)
        links = [(seen.x, first.x), (first.y, attention.x), (seen.x + attention.y, second.x)]
        links += [(second.y, mlp.x), (second.x + mlp.y, seen.y)]
        form = seen.form
        if (key := self.attentions[attention.name].form.rotation) is not None:
            wanted = attention.arguments[key]
            given = (k for k, each in seen.arguments.items() if _is_pair_of(each, wanted))
            if (form := form._replace(rotation=next(given, None))).rotation is None:
                return None
        norms = (self.norms[first.name], self.norms[second.name])
        is_plain = all(_same(*link) for link in links)
        return LayerPattern(form, attention.name, mlp.name, norms) if is_plain else None

    def _projections(
        self, seen: Observed, most: int
    ) -> Iterator[tuple[tuple[Observed, ...], Observed]]:
        """The linear layers that read the module's input, in each order, and the one it ends in."""
        children = self._children.get(seen.name, ())
        names = [name for name in children if is_linear(self._survey.model.get_submodule(name))]
        if not 1 < len(names) <= most + 1 or any(name not in self._seen for name in names):
            return
        *inputs, last = (self._seen[name] for name in names)
        if (
            seen.x.shape == seen.y.shape
            and _same(last.y, seen.y)
            and all(_same(each.x, seen.x) for each in inputs)
        ):
            yield from ((order, last) for order in permutations(inputs))


def _observed(name: str, call: ModuleCall) -> Observed | None:
    y, *extras = call.output if type(call.output) is tuple and call.output else (call.output,)
    floats = (key for key, each in call.arguments.items() if _is_floats(each))
    if (key := next(floats, None)) is None or not _is_floats(y):
        return None
    form = CallForm(key, len(extras) if type(call.output) is tuple else None)
    is_alone = all(each is None for each in extras)
    return Observed(name, form, call.arguments[key], y, call.arguments) if is_alone else None


def _is_floats(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32 and value.ndim > 1


def _is_rotation(value: Any, size: int) -> bool:
    """Cosines and sines, in which each angle serves both halves of a head."""
    if not (isinstance(value, tuple) and len(value) == 2 and all(map(_is_floats, value))):
        return False
    return all(x.shape == (1, TOKENS, size) and torch.equal(*x.tensor_split(2, -1)) for x in value)


def _is_pair_of(value: Any, rotation: tuple[Tensor, Tensor]) -> bool:
    return _is_rotation(value, rotation[0].shape[-1]) and all(map(torch.equal, value, rotation))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[0, :, None] + torch.cat([-second, first], -1) * sin[0, :, None]


def _same(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    return bool(((a - b).abs() <= TOLERANCE * b.abs().amax(-1, keepdim=True)).all())
