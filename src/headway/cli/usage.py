"""`headway usage`."""

import json
import re
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from headway.cli.shared import flag

UNITS_S = {"h": 3600, "d": 86_400}
COLUMNS = {
    "Requests": "{requests:,}",
    "Refused": "{refused:,}",
    "Failed": "{failed:,}",
    "Tokens in": "{input_tokens:,}",
    "Tokens out": "{output_tokens:,}",
    "Audio s": "{audio_seconds:,.0f}",
    "Device s": "{device_seconds:,.1f}",
    "Mean queue ms": "{mean_queue_ms:,.1f}",
    "Mean model ms": "{mean_model_ms:,.1f}",
}


def _parse_time(text: str) -> float:
    if ago := re.fullmatch(r"(\d{1,6})([hd])", text):
        return time.time() - int(ago[1]) * UNITS_S[ago[2]]
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        examples = "12h, 7d, 2026-03-01 or 2026-03-01T18:00"
        raise typer.BadParameter(f"give a time like {examples}") from None


def _time_option(help: str) -> Any:
    return typer.Option(parser=_parse_time, metavar="TIME", help=help)


def usage(
    config: Path | None = flag("--config", help="The server's configuration."),
    state_dir: Path | None = flag("--state-dir", help="The state folder."),
    since: Annotated[float | None, _time_option("Like 12h, 7d or 2026-03-01T18:00.")] = None,
    until: Annotated[float | None, _time_option("Like --since. Usage is hourly.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Requests, tokens, device seconds, and queue and model time, by tenant."""
    from headway.config import read_state_dir
    from headway.config.schema import ServerConfig
    from headway.store.usage import read_usage

    folder = state_dir or (read_state_dir(config) if config else ServerConfig().state_dir)
    rows = read_usage(folder, since or 0, until or float("inf"))
    for row in rows:
        for part, count in (("queue", "queued"), ("model", "started")):
            row[f"mean_{part}_ms"] = 1000 * row[f"{part}_seconds"] / max(row[count], 1)
    if as_json:
        print(json.dumps({"tenants": {row.pop("tenant"): row for row in rows}}))
    elif rows:
        from headway.tools.reports.document import print_table

        print_table([["Tenant", *COLUMNS], *map(_cells, rows)], pad_edge=False)
    else:
        print(f"No usage is recorded in {folder}{' for that time' if since or until else ''}.")


def _cells(row: dict[str, Any]) -> list[str]:
    name = row["tenant"] if row["tenant"].isprintable() else ascii(row["tenant"])
    return [name, *(cell.format_map(row) for cell in COLUMNS.values())]
