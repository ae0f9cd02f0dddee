"""Sampling a whole step where its logits are, so that only tokens come back from a GPU.

It follows sampling.py rule for rule, and each answer still draws from its own random stream.
"""

from collections.abc import Sequence
from itertools import chain
from math import inf

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headway.models.decoder.sampling import NO_TOKEN, STRIDE, Choice, Sampler, ranked
from headway.models.launching import upload


def propose_together(samplers: Sequence[Sampler], logits: Tensor) -> list[Choice]:
    if not samplers:
        return []
    device, logits = logits.device, logits.float()
    reporting = [row for row, each in enumerate(samplers) if each.asked.logprobs is not None]
    scores = logits[upload(reporting, device)].log_softmax(1) if reporting else None
    _adjust(samplers, logits)
    highest, tokens = logits.max(1)  # a NaN counts as the largest
    if drawing := [row for row, each in enumerate(samplers) if not each.is_greedy]:
        rows, drawers = upload(drawing, device), [samplers[row] for row in drawing]
        tokens[rows] = _draw(drawers, _weights(drawers, logits[rows] - highest[rows, None]))
    choices = [Choice(token) for token in tokens.where(highest.isfinite(), NO_TOKEN).tolist()]
    if scores is not None:
        counts = [samplers[row].asked.logprobs or 0 for row in reporting]
        own = scores.gather(1, tokens[upload(reporting, device), None])[:, 0].tolist()
        values, ids = (each.tolist() for each in scores.topk(min(max(counts), scores.shape[1])))
        for nth, (row, count) in enumerate(zip(reporting, counts, strict=True)):
            likeliest = ranked(zip(ids[nth][:count], values[nth], strict=False))
            choices[row] = Choice(choices[row].token, own[nth], likeliest)
    return choices


def _adjust(samplers: Sequence[Sampler], logits: Tensor) -> None:
    device = logits.device
    if any(repeated := [each.repeated() for each in samplers]):
        places = _places(repeated, device)
        penalties = upload([each.asked.repetition_penalty for each in samplers], device, np.float32)
        seen, penalty = logits[places], penalties[places[0]]
        logits[places] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if any(shifts := [each.shifts() for each in samplers]):
        amounts = [amount for each in shifts for amount in each.values()]
        logits[_places([list(each) for each in shifts], device)] += upload(
            amounts, device, np.float32
        )
    masks = {row: mask for row, each in enumerate(samplers) if (mask := each.allowed()) is not None}
    if masks:
        rows = upload(list(masks), device)
        allowed = upload([mask[: logits.shape[1]] for mask in masks.values()], device, np.uint8)
        logits[rows] = logits[rows].masked_fill_(allowed == 0, -inf)


def _places(ids: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    rows = np.repeat(np.arange(len(ids)), [len(each) for each in ids])
    return upload(rows, device), upload(np.fromiter(chain.from_iterable(ids), np.int32), device)


def _weights(samplers: Sequence[Sampler], lowered: Tensor) -> Tensor:
    asked, (_, size), device = [each.asked for each in samplers], lowered.shape, lowered.device
    settings = [[(each.temperature, each.min_p)] for each in asked]
    temperature, least = upload(settings, device, np.float32).unbind(2)
    weights = lowered.div_(temperature).exp_()
    if cut := [row for row, each in enumerate(asked) if 0 < each.top_k < size or each.top_p < 1]:
        rows = upload(cut, device)
        counts = [[asked[row].top_k if 0 < asked[row].top_k < size else size] for row in cut]
        top_k = upload(counts, device, np.int64)
        top_p = upload([[asked[row].top_p] for row in cut], device, np.float64)
        least[rows] = least[rows].maximum(_lightest_kept(weights[rows], top_k, top_p))
    return weights.masked_fill_(weights < least, 0)


def _lightest_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    heavy = weights.sort(descending=True).values
    sums = heavy.masked_fill_(heavy < heavy.gather(1, top_k - 1), 0).cumsum(1, dtype=torch.float64)
    return heavy.gather(1, torch.searchsorted(sums, top_p * sums[:, -1:]).minimum(top_k - 1))


def _draw(samplers: Sequence[Sampler], weights: Tensor) -> Tensor:
    def pick(among: Tensor, chance: Tensor) -> Tensor:
        sums = among.cumsum(1, dtype=torch.float64)
        found = torch.searchsorted(sums, chance * sums[:, -1:], right=True)
        return found.where(found < among.shape[1], 0)  # a row of NaN must not index out of range

    chances = upload([[each.chances()] for each in samplers], weights.device, np.float64)
    padded = functional.pad(weights, (0, -weights.shape[1] % STRIDE))
    stretches = padded.view(len(weights), -1, STRIDE)
    stretch = pick(stretches.sum(2), chances[..., 0])
    within = pick(stretches.take_along_dim(stretch[..., None], 1)[:, 0], chances[..., 1])
    return (STRIDE * stretch + within)[:, 0].clamp(max=weights.shape[1] - 1)
