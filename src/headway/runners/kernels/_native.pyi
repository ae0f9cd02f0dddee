import numpy as np
from numpy.typing import NDArray

from headway.runners import Floats

def supports(width: int, /) -> bool: ...
def linear(
    x: Floats, panels: Floats, bias: Floats, residual: Floats | None, out: Floats, threads: int, /
) -> None: ...
def attention(
    qkv: Floats,
    bounds: NDArray[np.int64],
    relative: Floats | None,
    out: Floats,
    width: int,
    threads: int,
    /,
) -> None: ...
