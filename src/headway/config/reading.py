"""From a TOML file to a checked configuration, with errors that name the key and the mend."""

import codecs
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from headway.config.schema import Config, key_digest
from headway.errors import SetupError

MAX_FILE_BYTES = 8 * 1024 * 1024
Table = dict[str, Any]


def read_config(path: Path) -> Table:
    """The file's tables, with the environment put in and paths taken from the file's folder."""
    try:
        table: Table = _expand(tomllib.loads(_read_text(path)), ())
    except (tomllib.TOMLDecodeError, ValueError) as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply") from None
    server, models = table.get("server"), table.get("models")
    if isinstance(server, dict) and isinstance(server.get("state_dir"), str):
        server["state_dir"] = _beside(path, server["state_dir"])
    for model in models.values() if isinstance(models, dict) else ():
        source = model.get("source") if isinstance(model, dict) else None
        if source and isinstance(source, str) and _is_beside(path, source):
            model["source"] = _beside(path, source)
    return table


def build_config(table: Table) -> Config:
    """Raises with one line for each problem."""
    try:
        config = Config.model_validate(table)
    except ValidationError as error:
        raise SetupError("\n".join(map(_explain, error.errors()))) from None
    problems = [*_model_problems(config), *_tenant_problems(config), *_other_problems(config)]
    if problems:
        raise SetupError("\n".join(problems))
    return config


def _is_beside(path: Path, source: str) -> bool:
    return source.endswith(".onnx") or os.path.isdir(_beside(path, source))  # noqa: PTH112


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise SetupError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes")
    # Windows editors and shells write byte order marks, and UTF-16.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(
            f"{path}, line {line}: this is not UTF-8; save the file as UTF-8"
        ) from None


def _beside(config_path: Path, path: str) -> str:
    return str(config_path.absolute().parent / os.path.expanduser(path))  # noqa: PTH111


def _expand(value: Any, where: tuple[str | int, ...]) -> Any:
    def variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise SetupError(f"{_dotted(where)}: the environment variable {match[1]} is not set")
        return os.environ[match[1]]

    if isinstance(value, dict):
        return {key: _expand(item, (*where, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, (*where, index)) for index, item in enumerate(value)]
    return re.sub(r"\$\{(\w+)\}", variable, value) if isinstance(value, str) else value


def _dotted(where: Iterable[str | int]) -> str:
    def step(part: str | int) -> str:
        if isinstance(part, int):
            return f"[{part}]"
        return f".{part}" if re.fullmatch(r"[\w-]+", part) else f".{part!r}"

    return "".join(map(step, where)).removeprefix(".")


def _explain(error: ErrorDetails) -> str:
    """Never repeats the value, which may be a key."""
    where = error["loc"]
    match error["type"]:
        case "extra_forbidden":
            problem = f"unknown key; {_suggest(str(where[-1]), _keys_beside(where))}"
        case "model_type" | "dict_type":
            shape = "" if error["type"] == "model_type" else ".NAME"
            problem = f"must be a table, like [{_dotted(where)}{shape}]"
            if len(where) == 2:
                problem += f"; settings go under [{where[0]}.NAME]"
        case "list_type":
            problem = 'must be a list, like ["a", "b"]'
        case _:
            problem = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{_dotted(where)}: {problem}"


def _keys_beside(where: tuple[str | int, ...]) -> list[str]:
    if len(where) == 1:
        return list(Config.model_fields)
    section: Any = Config.model_fields[str(where[0])].annotation
    return list((get_args(section) or (section,))[-1].model_fields)


def _suggest(wrong: str, known: Iterable[str]) -> str:
    choices = list(known)
    close = get_close_matches(wrong.lower(), choices, n=1)
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(choices)}"


def _model_problems(config: Config) -> Iterator[str]:
    owners = {name: name for name in config.models}
    for name, model in config.models.items():
        for alias in model.aliases:
            if owners.setdefault(alias, name) != name:
                where = _dotted(("models", name, "aliases"))
                yield f"{where}: {alias!r} already names the model {owners[alias]!r}; drop one"


def _tenant_problems(config: Config) -> Iterator[str]:
    tiers = config.all_tiers
    owners: dict[bytes, str] = {}
    for name, tenant in config.tenants.items():
        where = _dotted(("tenants", name))
        named = [("tier", tenant.tier), *(("allowed_tiers", t) for t in tenant.allowed_tiers or ())]
        for key, tier in named:
            if tier not in tiers:
                yield f"{where}.{key}: no tier is named {tier!r}; {_suggest(tier, tiers)}"
        if tenant.allowed_tiers is not None and tenant.tier not in tenant.allowed_tiers:
            yield f"{where}.allowed_tiers: must include its default tier, {tenant.tier!r}"
        for index, key in enumerate(tenant.keys):
            owner = owners.setdefault(key_digest(key), name)
            if owner != name:
                yield f"{where}.keys[{index}]: is also a key of {owner!r}; give each its own"


def _other_problems(config: Config) -> Iterator[str]:
    if config.tenants and config.server.api_keys:
        yield "server.api_keys: with tenants configured, put each key under its tenant instead"
    if len(config.workers) > 1:
        yield "workers: one worker serves every model; keep one [workers.NAME] table"
    for name, tier in config.all_tiers.items():
        where = _dotted(("tiers", name))
        if not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
            yield f"{where}: a tier's name goes in headers, so use only letters, digits and _ . -"
        if tier.window_ms >= (5000 if tier.max_queue_ms is None else tier.max_queue_ms):
            yield f"{where}.max_queue_ms: set it above window_ms, or a lone request would time out"
