"""Each tenant's hourly usage, in SQLite."""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from headway.errors import SetupError

FILE, VERSION = "usage.sqlite3", 1
HOUR_S = 3600
COUNTS = ("requests", "refused", "failed", "queued", "started")
TOKENS = ("input_tokens", "output_tokens", "cached_tokens")
SECONDS = ("audio_seconds", "device_seconds", "queue_seconds", "model_seconds")
COLUMNS = (*COUNTS, *TOKENS, *SECONDS)

SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS usage (
        hour INTEGER NOT NULL, tenant TEXT NOT NULL, model TEXT NOT NULL, tier TEXT NOT NULL,
        {", ".join(f"{name} {'REAL' if name in SECONDS else 'INTEGER'}" for name in COLUMNS)},
        PRIMARY KEY (hour, tenant, model, tier)
    ) WITHOUT ROWID;
    PRAGMA user_version = {VERSION};
"""
UPSERT = f"""
    INSERT INTO usage VALUES (?, ?, ?, ?{", ?" * len(COLUMNS)})
    ON CONFLICT DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in COLUMNS)}
"""
TOTALS = f"""
    SELECT tenant, {", ".join(f"sum({name}) AS {name}" for name in COLUMNS)} FROM usage
    WHERE hour > ? AND hour < ? GROUP BY tenant ORDER BY sum(device_seconds) DESC, tenant
"""

UsageKey = tuple[int, str, str, str]  # the hour's first second, tenant, model, tier


def add_usage(state_dir: Path, rows: Mapping[UsageKey, Mapping[str, float]]) -> None:
    """Adds the rows in one transaction. Several servers may share the file."""
    state_dir.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(state_dir / FILE)) as database:
        if not _version(database):
            database.executescript(SCHEMA)
        with database:
            values = [(*key, *(row.get(name, 0) for name in COLUMNS)) for key, row in rows.items()]
            database.executemany(UPSERT, values)


def read_usage(state_dir: Path, since: float, until: float) -> list[dict[str, Any]]:
    """Each tenant's totals, over every hour that overlaps the time range."""
    file = (state_dir / FILE).absolute()
    if not file.exists():
        return []
    try:
        with closing(sqlite3.connect(file)) as database:
            database.row_factory = sqlite3.Row
            rows = database.execute(TOTALS, (since - HOUR_S, until)) if _version(database) else ()
            return list(map(dict, rows))
    except sqlite3.Error as error:
        raise SetupError(f"cannot read {file}: {error}") from None


def _version(database: sqlite3.Connection) -> int:
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise sqlite3.DatabaseError(f"it has format {version}, from a newer Headway")
    return version
