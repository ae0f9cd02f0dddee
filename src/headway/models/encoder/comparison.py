"""Compares an encoder's forward pass with transformers' own."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor

from headway.checkpoints.encoder import EncoderSpec
from headway.models.encoder.architecture import EncoderPath
from headway.models.encoder.reference import Probe, ProbeSet
from headway.models.encoder.unused import has_scoring_head
from headway.models.runner import finish
from headway.models.self_check import Comparison

# Above each type's rounding. A wrong forward pass is usually off by about 1.
LIMITS = {"float32": 0.0005, "float16": 0.05, "bfloat16": 0.25, "int8": 0.25}
FLOAT16_PEAK = torch.finfo(torch.float16).max / 4  # other texts reach higher than the probes


@torch.inference_mode()
def compare(
    path: EncoderPath, made: ProbeSet, device: torch.device, has_choice: bool
) -> Comparison:
    """With `has_choice`, a wider type can be used instead of one that nearly overflows."""
    probes, spec = made.probes, made.source.spec
    library = f"transformers {transformers.__version__}"
    scope = f"{len(probes)} probes of up to {probes[-1].input.tokens} tokens"
    # Only the tuned path reads tokenizer.json itself, and transformers may set it up differently.
    if path.name == "tuned" and (wrong := _misread(path.tokenizer, probes)):
        return Comparison(library, scope, "the number with other token ids", wrong, 0)
    if has_choice and path.dtype == "float16" and made.peak > FLOAT16_PEAK:
        return Comparison(library, scope, "the largest activation", made.peak, FLOAT16_PEAK)
    # A score may be near zero, so its error is relative to the largest.
    floor = max(1, *(probe.expected.norm().item() for probe in probes)) if _scores(spec) else 1e-12
    errors = [
        ((ours.float().cpu() - theirs).norm() / theirs.norm().clamp(min=floor)).item()
        for group in (probes[:1], probes)
        for ours, theirs in _pairs(path, spec, group, device)
    ]
    measure = f"the relative error in {'logits' if _scores(spec) else 'token states'}"
    worst = float(np.max(errors))  # unlike Python's, it keeps a NaN
    return Comparison(library, f"{scope}, alone and batched", measure, worst, LIMITS[path.dtype])


def _scores(spec: EncoderSpec) -> bool:
    return has_scoring_head(spec) or bool(spec.score_tokens)


def _misread(description: str, probes: Sequence[Probe]) -> int:
    tokenizer = Tokenizer.from_str(description)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    encodings = tokenizer.encode_batch([probe.text for probe in probes])
    return sum(ours.ids != probe.all_ids for ours, probe in zip(encodings, probes, strict=True))


def _pairs(
    path: EncoderPath, spec: EncoderSpec, probes: Sequence[Probe], device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Our rows and the reference's, computed in each way that serving computes them."""
    waiting = iter(probes)
    for batch in path.batches([probe.input for probe in probes], device):
        expected = [next(waiting).expected for _ in batch.inputs]
        if has_scoring_head(spec):
            yield from zip(finish(path.model.logits(batch))[:, None], expected, strict=True)
            continue
        if not spec.score_tokens:
            states = finish(path.model.states(batch))
            yield from zip(states.split_with_sizes(batch.lengths), expected, strict=True)
        if (kept := batch.pooled_alone(spec)) is not None:
            places = [0] * len(kept) if spec.score_tokens else kept - batch.bounds[:-1]
            theirs = [rows[place] for rows, place in zip(expected, places, strict=True)]
            yield from zip(finish(path.model.states(batch, kept)), theirs, strict=True)
