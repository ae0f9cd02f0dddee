"""What is stored of a file and of a batch. Names are OpenAI's, and times are seconds since 1970."""

import secrets
import time
from typing import Literal

from msgspec import Struct, field

KEPT_S = 30 * 86_400  # files by default and at most, and batches once they are over

Status = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "cancelling",
    "completed",
    "failed",
    "expired",
    "cancelled",
]


def new_id(prefix: str) -> str:
    """Ids sort by age, so a listing can go on after one that has been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def now() -> int:
    return int(time.time())


class FileRecord(Struct, frozen=True):
    id: str
    tenant: str
    purpose: str
    filename: str
    bytes: int
    created_at: int
    expires_at: int
    blob: str  # its name on disk


class Problem(Struct, frozen=True):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Tally(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0


class BatchRecord(Struct, frozen=True, kw_only=True):
    id: str
    tenant: str
    endpoint: str
    input_file_id: str
    input_blob: str
    completion_window: str
    output_kept_s: int
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    status: Status = "validating"
    reached: dict[str, int] = {}  # when it took each status
    model: str | None = None
    reserved_bytes: int = 0  # of its tenant's quota, for an error file of all its lines
    problems: list[Problem] = []
    tally: Tally = field(default_factory=Tally)  # until it is over, its journal knows better
    output_file_id: str | None = None
    error_file_id: str | None = None

    @property
    def is_over(self) -> bool:
        return self.status in ("completed", "failed", "expired", "cancelled")

    @property
    def result_blobs(self) -> tuple[str, str]:
        return f"{self.id}_output.jsonl", f"{self.id}_error.jsonl"
