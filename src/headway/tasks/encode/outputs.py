"""The steps after an encoder that depend on the request: truncation, norms and activations."""

from collections.abc import Sequence
from math import sqrt

import numpy as np

from headway.protocol.inputs import Floats

SMALLEST_NORM = 1e-12


def vectors(outputs: Sequence[bytes], dimensions: int, *, normalize: bool) -> Floats:
    """Truncates before it normalizes, so that shortened vectors have unit length too."""
    if normalize and len(outputs) == 1:  # the commonest request, in half as many calls
        row = np.frombuffer(outputs[0], np.float32)[:dimensions].astype(np.float64)
        row /= max(sqrt(row.dot(row)), SMALLEST_NORM)
        return row.astype(np.float32)[None]
    rows = matrix(b"".join(outputs), len(outputs))[:, :dimensions]
    if normalize:
        # In float64, where the square of no float32 overflows.
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
        rows = rows / np.maximum(norms, SMALLEST_NORM)[:, None]
    return np.ascontiguousarray(rows, np.float32)


def logits(outputs: Sequence[bytes]) -> Floats:
    return matrix(b"".join(outputs), len(outputs))


def probabilities(scores: Floats, *, exclusive: bool) -> Floats:
    """A softmax over labels that exclude each other, and else a sigmoid for each."""
    if exclusive and scores.shape[1] > 1:
        totals = np.logaddexp.reduce(scores, axis=1, keepdims=True)
    else:
        totals = np.logaddexp(scores, 0)
    result: Floats = np.exp(scores - totals)
    return result


def best_first(scores: Floats) -> list[int]:
    """Ties stay in the order given."""
    return list(np.argsort(-scores, kind="stable").tolist())


def matrix(output: bytes, rows: int) -> Floats:
    return np.frombuffer(output, np.float32).reshape(rows, len(output) // 4 // rows)
