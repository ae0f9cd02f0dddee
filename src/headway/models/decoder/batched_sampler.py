"""Samples a whole step on the device, so that only tokens are copied back from a GPU.

It follows sampler.py rule for rule, and each sequence still draws from its own random stream.
"""

from collections.abc import Sequence
from math import inf

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headway.models.cuda_stream import upload
from headway.models.decoder.sampler import CHUNK, NO_TOKEN, SampledToken, Sampler, ranked
from headway.protocol.inputs import Integers


def sample_batch(samplers: Sequence[Sampler], logits: Tensor) -> list[SampledToken]:
    if not samplers:
        return []
    device, logits = logits.device, logits.float()
    reporting = [row for row, each in enumerate(samplers) if each.params.logprobs is not None]
    scores = logits[upload(reporting, device)].log_softmax(1) if reporting else None
    _adjust(samplers, logits)
    highest, tokens = logits.max(1)  # a NaN counts as the largest
    if drawing := [row for row, each in enumerate(samplers) if not each.is_greedy]:
        rows, chosen = upload(drawing, device), [samplers[row] for row in drawing]
        tokens[rows] = _draw(chosen, _weights(chosen, logits[rows] - highest[rows, None]))
    sampled = [SampledToken(token) for token in tokens.where(highest.isfinite(), NO_TOKEN).tolist()]
    if scores is not None:
        counts = [samplers[row].params.logprobs or 0 for row in reporting]
        own = scores.gather(1, tokens[upload(reporting, device), None])[:, 0].tolist()
        values, ids = (each.tolist() for each in scores.topk(min(max(counts), scores.shape[1])))
        for nth, (row, count) in enumerate(zip(reporting, counts, strict=True)):
            top_logprobs = ranked(zip(ids[nth][:count], values[nth], strict=False))
            sampled[row] = SampledToken(sampled[row].token, own[nth], top_logprobs)
    return sampled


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


def _weights(samplers: Sequence[Sampler], lowered: Tensor) -> Tensor:
    params, (_, size), device = [each.params for each in samplers], lowered.shape, lowered.device
    settings = [[(each.temperature, each.min_p)] for each in params]
    temperature, least = upload(settings, device, np.float32).unbind(2)
    weights = lowered.div_(temperature).exp_()
    if cut := [row for row, each in enumerate(params) if 0 < each.top_k < size or each.top_p < 1]:
        rows = upload(cut, device)
        counts = [[params[row].top_k if 0 < params[row].top_k < size else size] for row in cut]
        top_k = upload(counts, device, np.int64)
        top_p = upload([[params[row].top_p] for row in cut], device, np.float64)
        least[rows] = least[rows].maximum(_cutoff_weight(weights[rows], top_k, top_p))
    return weights.masked_fill_(weights < least, 0)


def _cutoff_weight(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    heavy = weights.sort(descending=True).values
    sums = heavy.masked_fill_(heavy < heavy.gather(1, top_k - 1), 0).cumsum(1, dtype=torch.float64)
    return heavy.gather(1, torch.searchsorted(sums, top_p * sums[:, -1:]).minimum(top_k - 1))


def _draw(samplers: Sequence[Sampler], weights: Tensor) -> Tensor:
    def pick(among: Tensor, uniform: Tensor) -> Tensor:
        sums = among.cumsum(1, dtype=torch.float64)
        found = torch.searchsorted(sums, uniform * sums[:, -1:], right=True)
        return found.where(found < among.shape[1], 0)  # a row of NaN must not index out of range

    uniforms = upload([[each.uniforms()] for each in samplers], weights.device, np.float64)
    padded = functional.pad(weights, (0, -weights.shape[1] % CHUNK))
    chunks = padded.view(len(weights), -1, CHUNK)
    chunk = pick(chunks.sum(2), uniforms[..., 0])
    within = pick(chunks.take_along_dim(chunk[..., None], 1)[:, 0], uniforms[..., 1])
    return (CHUNK * chunk + within)[:, 0].clamp(max=weights.shape[1] - 1)
