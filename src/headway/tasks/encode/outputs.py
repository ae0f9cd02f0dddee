"""The last steps from a model's outputs to an answer, which depend on the request."""

from collections.abc import Sequence

import numpy as np

from headway.errors import Cause, RequestError
from headway.protocol.inputs import Floats
from headway.service.models import Model


def checked_dimensions(model: Model, asked: int | None) -> int:
    most = model.loaded.dimensions
    if asked is not None and not 1 <= asked <= most:
        message = f"dimensions must be from 1 to {most} for this model."
        raise RequestError(Cause.INVALID, message, param="dimensions")
    return asked or model.spec.default_dimensions or most


def normalizes(model: Model, *, is_cut: bool) -> bool:
    """Where the request does not say."""
    configured = model.config.normalize
    return model.spec.normalize or is_cut if configured is None else configured


def vectors(outputs: Sequence[bytes], dimensions: int, *, normalize: bool) -> Floats:
    """Cuts first and normalizes after, so that shortened vectors are of unit length too."""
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
    shares: Floats = np.exp(scores - totals)
    return shares


def best_first(scores: Floats) -> list[int]:
    """Ties stay in the order given."""
    return list(np.argsort(-scores, kind="stable").tolist())


def matrix(output: bytes, rows: int) -> Floats:
    return np.frombuffer(output, np.float32).reshape(rows, -1)
