"""Samples a whole step on the device, so that only tokens are copied back from a GPU.

It follows sampler.py rule for rule, and each sequence still draws from its own random stream.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headway.kernels import plain
from headway.models.cuda_stream import upload
from headway.models.decoder.sampler import CHUNK, NO_TOKEN, SampledToken, Sampler, ranked
from headway.protocol.inputs import Integers

Cutoff = Callable[[Tensor, Tensor, Tensor], Tensor]  # a back end's `cutoff_weights`


class LaunchedSamples(NamedTuple):
    tokens: Tensor  # on the device, for the next step; a row that failed still has a valid id
    read: Callable[[], list[SampledToken]]  # only once the device has done what was launched


def launch_sampling(
    samplers: Sequence[Sampler], logits: Tensor, cutoff: Cutoff = plain.cutoff_weights
) -> LaunchedSamples:
    """Never waits for the device. Penalties, masks and random numbers are read at once."""

    def read() -> list[SampledToken]:
        chosen, *reports = (each.tolist() for each in copies)
        sampled = [SampledToken(token) for token in chosen]
        for (row, count), own, values, ids in zip(counts.items(), *reports, strict=True):
            top_logprobs = ranked(zip(ids[:count], values, strict=False))
            sampled[row] = SampledToken(chosen[row], own, top_logprobs)
        return sampled

    device, logits = logits.device, logits.float()
    asked = enumerate(each.params.logprobs for each in samplers)
    counts = {row: count for row, count in asked if count is not None}
    if counts:
        reporting = upload(list(counts), device)
        scores = logits[reporting].log_softmax(1)
    _adjust(samplers, logits)
    highest, tokens = logits.max(1)  # a NaN counts as the largest
    if drawing := [row for row, each in enumerate(samplers) if not each.is_greedy]:
        rows, drawers = upload(drawing, device), [samplers[row] for row in drawing]
        weights = _weights(drawers, logits[rows].sub_(highest[rows, None]), cutoff)
        tokens[rows] = _draw(drawers, weights).clamp_(max=logits.shape[1] - 1)
    outputs = [tokens.where(highest.isfinite(), NO_TOKEN)]
    if counts:
        outputs.append(scores.gather(1, tokens[reporting, None])[:, 0])
        outputs += scores.topk(min(max(counts.values()), scores.shape[1]))
    copies = [each.to("cpu", non_blocking=True) for each in outputs]
    return LaunchedSamples(tokens, read)


def _adjust(samplers: Sequence[Sampler], logits: Tensor) -> None:
    device = logits.device
    if any(map(len, repeated := [each.repeated() for each in samplers])):
        places = _places(repeated, device)
        factors = [each.params.repetition_penalty for each in samplers]
        seen, penalty = logits[places], upload(factors, device, np.float32)[places[0]]
        logits[places] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if any(shifts := [each.shifts() for each in samplers]):
        amounts = upload([by for each in shifts for by in each.values()], device, np.float32)
        logits[_places([np.fromiter(each, np.int32) for each in shifts], device)] += amounts
    masks = {row: mask for row, each in enumerate(samplers) if (mask := each.allowed()) is not None}
    if masks:
        rows = upload(list(masks), device)
        allowed = upload([mask[: logits.shape[1]] for mask in masks.values()], device, np.uint8)
        logits[rows] = logits[rows].masked_fill_(allowed == 0, -inf)


def _places(ids: list[Integers], device: torch.device) -> tuple[Tensor, Tensor]:
    rows = np.repeat(np.arange(len(ids)), [len(each) for each in ids])
    return upload(rows, device), upload(np.concatenate(ids), device)


def _weights(samplers: Sequence[Sampler], lowered: Tensor, cutoff: Cutoff) -> Tensor:
    """Padded to whole chunks, so that one compiled kernel also serves every vocabulary."""
    params, (_, size), device = [each.params for each in samplers], lowered.shape, lowered.device
    settings = [[(each.temperature, each.min_p)] for each in params]
    temperature, least = upload(settings, device, np.float32).unbind(2)
    weights = lowered.div_(temperature).exp_()
    if size % CHUNK:
        weights = functional.pad(weights, (0, -size % CHUNK))
    if cut := [row for row, each in enumerate(params) if 0 < each.top_k < size or each.top_p < 1]:
        rows, chosen = upload(cut, device), [params[row] for row in cut]
        counts = [[each.top_k if 0 < each.top_k < size else weights.shape[1]] for each in chosen]
        top_p = upload([[each.top_p] for each in chosen], device, np.float32)
        least[rows] = least[rows].maximum(cutoff(weights[rows], upload(counts, device), top_p))
    return weights.masked_fill_(weights < least, 0)


def _draw(samplers: Sequence[Sampler], weights: Tensor) -> Tensor:
    def pick(among: Tensor, uniform: Tensor) -> Tensor:
        sums = among.cumsum(1, dtype=torch.float64)
        found = torch.searchsorted(sums, uniform * sums[:, -1:], right=True)
        return found.where(found < among.shape[1], 0)  # a row of NaN must not index out of range

    uniforms = upload([[each.uniforms()] for each in samplers], weights.device, np.float64)
    chunks = weights.view(len(weights), -1, CHUNK)
    chunk = pick(chunks.sum(2), uniforms[..., 0])
    within = pick(chunks.take_along_dim(chunk[..., None], 1)[:, 0], uniforms[..., 1])
    return (CHUNK * chunk + within)[:, 0]
