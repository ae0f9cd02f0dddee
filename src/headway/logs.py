"""The server's own log, on standard error. The log never holds a key or a request's text."""

import json
import logging
from datetime import UTC, datetime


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
    plain = logging.Formatter("headway: %(message)s")
    handler.setFormatter(JsonFormatter() if style == "json" else plain)
    handler.name, root = __name__, logging.getLogger()
    root.handlers = [*(other for other in root.handlers if other.name != __name__), handler]
    logging.getLogger("headway").setLevel(logging.INFO)
    logging.captureWarnings(style == "json")
