"""The errors and options that TEI's endpoints share."""

from typing import Literal

from msgspec import Struct

from headway.api.openai.errors import openai_error
from headway.errors import Cause, RequestError
from headway.tasks.encode.inputs import EncodeOptions

KINDS = {  # where the status differs from OpenAI's, or the kind does not follow from it
    Cause.INVALID: (422, "Validation"),
    Cause.EMPTY: (400, "Empty"),
    Cause.UNSUPPORTED: (422, "Validation"),
    Cause.PAST_CONTEXT: (422, "Validation"),
    Cause.WRONG_MODEL: (424, "Backend"),
    Cause.MODEL_FAILED: (424, "Backend"),
    Cause.UPSTREAM_FAILED: (502, "Backend"),
}
KIND_OF_STATUS = {429: "Overloaded", 500: "Backend", 503: "Unhealthy", 504: "Backend"}


def tei_error(error: RequestError) -> tuple[int, dict[str, object]]:
    usual, _ = openai_error(error)
    status, kind = KINDS.get(error.cause, (usual, KIND_OF_STATUS.get(usual, "Validation")))
    return status, {"error": error.message, "error_type": kind}


class TruncateOptions(Struct, kw_only=True):
    model: str | None = None
    truncate: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None

    def options(self, prompt_name: str | None = None, *, per_token: bool = False) -> EncodeOptions:
        direction = self.truncation_direction
        keep_end = direction in ("left", "Left") if direction else None
        return EncodeOptions(
            self.truncate, keep_end, prompt_name, own_ids=True, per_token=per_token
        )


class PromptOptions(TruncateOptions, kw_only=True):
    prompt_name: str | None = None
