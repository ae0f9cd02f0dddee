"""The server's own log, on standard error. The log never holds a key or a request's text."""

import json
import logging
import re
from datetime import UTC, datetime

# What ends a line, moves a terminal's cursor or reorders text.
CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class TextFormatter(logging.Formatter):
    """Only a record starts at the margin, so no name or error's text can pass for one."""

    def format(self, record: logging.LogRecord) -> str:
        lines = [f"headway: {record.getMessage()}"]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n  ".join(CONTROL.sub(lambda found: ascii(found[0])[1:-1], each) for each in lines)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_as(style: str = "text") -> None:
    """Configures logging: Headway's messages from INFO up, and other libraries' from WARNING."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if style == "json" else TextFormatter())
    handler.name, root = __name__, logging.getLogger()
    root.handlers = [*(other for other in root.handlers if other.name != __name__), handler]
    logging.getLogger("headway").setLevel(logging.INFO)
    logging.captureWarnings(True)
