"""The steps after an encoder that depend on the request: truncation, norms and activations."""

from collections.abc import Sequence

import numpy as np

from headway.protocol.inputs import Floats


def vectors(outputs: Sequence[bytes], dimensions: int, *, normalize: bool) -> Floats:
    """Truncates before it normalizes, so that shortened vectors have unit length too."""
    rows = matrix(b"".join(outputs), len(outputs))[:, :dimensions]
    if normalize:
        # In float64, where the square of no float32 overflows.
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
        rows = rows / np.maximum(norms, 1e-12)[:, None]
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
