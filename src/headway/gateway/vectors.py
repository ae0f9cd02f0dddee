"""The last steps of an embedding, which depend on the request."""

from collections.abc import Sequence

import numpy as np

from headway.errors import Cause, RequestError
from headway.gateway.catalog import Model
from headway.runners import Floats


def checked_dimensions(model: Model, asked: int | None) -> int:
    most = model.spec.dimensions
    if asked is not None and not 1 <= asked <= most:
        message = f"dimensions must be from 1 to {most} for this model."
        raise RequestError(Cause.INVALID, message, param="dimensions")
    return asked or model.spec.default_dimensions or most


def vectors(outputs: Sequence[bytes], dimensions: int, *, normalize: bool) -> Floats:
    """Cuts first and normalizes after, so that shortened vectors are of unit length too."""
    rows = np.frombuffer(b"".join(outputs), np.float32).reshape(len(outputs), -1)[:, :dimensions]
    if normalize:
        # In float64, where the square of no float32 overflows.
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
        rows = rows / np.maximum(norms, 1e-12)[:, None]
    return np.ascontiguousarray(rows, np.float32)
