"""Each tenant's hourly usage, in SQLite."""

import sqlite3
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from headway.errors import SetupError

FILE, VERSION = "usage.sqlite3", 1
HOUR_S = 3600
WRITER_KEPT_S = 30 * 86_400  # after its last increment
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
# Version 0.1.0 made no such table, and ignores it.
WRITERS = """
    CREATE TABLE IF NOT EXISTS writers (
        writer TEXT PRIMARY KEY, serial INTEGER NOT NULL, written_at INTEGER NOT NULL
    )
"""
ADVANCE = """
    INSERT INTO writers VALUES (?, ?, ?) ON CONFLICT (writer) DO UPDATE
    SET serial = excluded.serial, written_at = excluded.written_at
    WHERE writers.serial < excluded.serial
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


class UsageIncrement(NamedTuple):
    writer: str  # unique to one run of one process
    serial: int  # a writer repeats an increment until it is stored, and only then sends the next
    rows: Mapping[UsageKey, Mapping[str, float]]


def add_usage(state_dir: Path, increment: UsageIncrement) -> None:
    """Adds an increment, unless it has been added. Several processes may share the file."""
    state_dir.mkdir(parents=True, exist_ok=True)
    (writer, serial, rows), now = increment, int(time.time())
    values = [(*key, *(row.get(name, 0) for name in COLUMNS)) for key, row in rows.items()]
    with closing(sqlite3.connect(state_dir / FILE)) as database:
        if not _version(database):
            database.executescript(SCHEMA)
        with database:
            database.execute("BEGIN IMMEDIATE")
            database.execute(WRITERS)
            if database.execute(ADVANCE, (writer, serial, now)).rowcount:
                database.executemany(UPSERT, values)
            if serial == 1:
                database.execute("DELETE FROM writers WHERE written_at < ?", (now - WRITER_KEPT_S,))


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
