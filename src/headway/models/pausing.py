"""Pause points for a forward pass that cannot yield, such as one of transformers'."""

from collections.abc import Callable

from greenlet import getcurrent, greenlet

from headway.models.runner import Steps, T


class _Pausable(greenlet):
    """Tells our greenlets from any that the thread's owner may have."""


def in_steps(forward: Callable[[], T]) -> Steps[T]:
    """Runs `forward` in a greenlet, and yields whenever it calls `pause_point`.

    Other passes of the same model run during a pause, so `forward` must keep its batch in its
    arguments or in a ContextVar that it sets itself. Each greenlet has its own context.
    """
    computation = _Pausable(forward)
    result: T = computation.switch()
    while not computation.dead:
        yield
        result = computation.switch()
    return result


def pause_point(*_: object) -> None:
    """Does nothing outside `in_steps`. It ignores its arguments, so it can be a module's hook."""
    current = getcurrent()
    if isinstance(current, _Pausable) and current.parent is not None:
        current.parent.switch()
