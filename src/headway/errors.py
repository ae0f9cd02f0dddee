"""Failures that are someone's to mend, as opposed to bugs."""

import logging
from enum import Enum, auto


class SetupError(Exception):
    """The server cannot start as asked. The message is shown as it is, with no traceback."""


class Cause(Enum):
    """Why a request failed. Each API family gives it its own status and shape."""

    MALFORMED = auto()  # not JSON
    INVALID = auto()
    EMPTY = auto()
    UNSUPPORTED = auto()  # a parameter
    PAST_CONTEXT = auto()
    TOO_LARGE = auto()
    UNAUTHORIZED = auto()
    UNKNOWN_MODEL = auto()
    WRONG_MODEL = auto()  # it cannot do what the route asks
    NO_ROUTE = auto()
    WRONG_METHOD = auto()
    OVERLOADED = auto()
    UNAVAILABLE = auto()
    MODEL_FAILED = auto()
    INTERNAL = auto()


class RequestError(Exception):
    def __init__(
        self,
        cause: Cause,
        message: str,
        *,
        param: str | None = None,
        retry_after_ms: float | None = None,
    ) -> None:
        super().__init__(message)
        self.cause = cause
        self.message = message
        self.param = param
        self.retry_after_ms = retry_after_ms


def overloaded(reason: str, retry_after_ms: float) -> RequestError:
    message = f"{reason} Retry in {max(retry_after_ms / 1000, 0.1):,.1f} s."
    return RequestError(Cause.OVERLOADED, message, retry_after_ms=retry_after_ms)


def log_to_terminal() -> None:
    """Ours from INFO up, and other libraries' from WARNING."""
    logging.basicConfig(format="headway: %(message)s", level=logging.WARNING)
    logging.getLogger("headway").setLevel(logging.INFO)


def one_line(error: BaseException) -> str:
    """Another library's exception, short enough for a terminal line or an error body."""
    text = " ".join(str(error).split())
    return text if isinstance(error, SetupError) else f"{type(error).__name__}: {text[:400]}"


def quoted(text: str) -> str:
    """A client's text, safe to echo: short, and with no control characters."""
    return repr(text if len(text) <= 100 else text[:100] + "…")
