"""Resolves a SOURCE (a folder, `id`, `id@revision` or a GGUF file) to a folder, downloading it."""

import glob
import logging
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    hf_hub_download,
    model_info,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils._validators import validate_repo_id

from headway.checkpoints.files import read_json
from headway.checkpoints.gguf import describe, is_gguf, parts_of
from headway.errors import SetupError, one_line

log = logging.getLogger(__name__)

HUB_TIMEOUT_S = 10
# Repositories hold the same weights in several formats, so files are asked for by name.
WANTED = [
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "adapter_config.json",
    "model_index.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "config_sentence_transformers.json",
    "modules.json",
    "sentence_*_config.json",
    "[0-9]*_*/*.json",
    "[0-9]*_*/model.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
]


def fetch(source: str, *, with_code: bool) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if is_gguf(source):
        return describe(_fetch_gguf(source))
    return fetch_files(source, [*WANTED, "*.py"] if with_code else WANTED, _older_forms)


def _fetch_gguf(source: str) -> Path:
    file, (repo, _, name) = Path(source).expanduser(), source.partition(":")
    if file.is_file():
        return file.absolute()  # not resolved: a link has the file's other parts beside it
    if not name:
        raise SetupError(f"there is no file {file}; one on the Hub is named REPOSITORY:FILE.gguf")
    file = fetch_files(repo, [glob.escape(str(part)) for part in parts_of(Path(name))]) / name
    if not file.is_file():
        raise SetupError(f"{repo} has no file {name}")
    return file


def fetch_files(
    source: str, wanted: list[str], instead: Callable[[Path], list[str]] = lambda _: []
) -> Path:
    """Downloads `wanted`. `instead` names replacements for files that the repository lacks."""
    repo, _, revision = source.partition("@")
    try:
        validate_repo_id(repo)
    except errors.HFValidationError:
        raise SetupError(f"{source} is neither a folder nor a Hugging Face id") from None

    def snapshot(*, offline: bool) -> Path:
        get = partial(snapshot_download, repo, revision=revision or None, local_files_only=offline)
        folder = Path(get(allow_patterns=wanted))
        return Path(get(allow_patterns=others)) if (others := instead(folder)) else folder

    try:
        # Checked first, because a download waits without limit on a network that drops packets.
        model_info(repo, revision=revision or None, timeout=HUB_TIMEOUT_S)
        return snapshot(offline=False)
    except Exception as error:
        problem = _explain(error, repo, revision)
    try:
        folder = snapshot(offline=True)
    except OSError:
        raise SetupError(problem) from None
    if not constants.HF_HUB_OFFLINE:
        log.warning("using the cached copy of %s: the Hub did not serve it", source)
    return folder


def preview(source: str) -> Any:
    """A transformers checkpoint's config.json, ahead of its weights.

    None for a sentence-transformers model, and on any failure, which `fetch` will explain.
    """
    repo, _, revision = source.partition("@")
    with suppress(Exception), tempfile.TemporaryDirectory() as scratch:
        if Path(source).expanduser().is_dir():
            return plain_config(Path(source).expanduser())
        if is_gguf(source):  # its config is inside it
            return plain_config(fetch(source, with_code=False))
        cached = try_to_load_from_cache(repo, "config.json", revision=revision or None)
        if isinstance(cached, str):
            return plain_config(Path(cached).parent)
        info = model_info(repo, revision=revision or None, timeout=HUB_TIMEOUT_S)
        if all(file.rfilename != "modules.json" for file in info.siblings or ()):
            # Kept out of the cache, where it would look like a copy of the model.
            path = hf_hub_download(repo, "config.json", revision=info.sha, cache_dir=scratch)
            return read_json(Path(path))
    return None


def plain_config(folder: Path) -> Any:
    return None if (folder / "modules.json").exists() else read_json(folder / "config.json")


def _older_forms(folder: Path) -> list[str]:
    patterns = []
    if not (folder / "tokenizer.json").exists():
        patterns += ["vocab.txt", "vocab.json", "merges.txt", "added_tokens.json", "*.model"]
    if not (folder / "model.safetensors").exists():
        index = read_json(folder / "model.safetensors.index.json", {})
        shards = sorted(set(index.get("weight_map", {}).values()))  # which may have any names
        patterns += [glob.escape(name) for name in shards if not (folder / name).exists()]
        if not shards:
            patterns += ["gptq_model-*.safetensors", "pytorch_model.bin.index.json"]
            patterns += ["pytorch_model-*-of-*.bin"]
    for module in (folder, *folder.glob("*_Dense"), *folder.glob("*_LayerNorm")):
        if not any(module.glob("*.safetensors")):
            patterns.append((module / "pytorch_model.bin").relative_to(folder).as_posix())
    return patterns


def _explain(error: BaseException, repo: str, revision: str) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    match error:
        case errors.GatedRepoError():
            return f"{repo} is gated: accept its terms on the Hub, and set HF_TOKEN to your token"
        case errors.RevisionNotFoundError():
            return f"{repo} has no revision {revision!r}"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            wanted = f"{repo}@{revision}" if revision else repo
            return (
                f"{wanted} is not a folder, and the Hub does not serve it "
                f"(HTTP {error.response.status_code}): check the name, "
                "or set HF_TOKEN if it is private"
            )
        case errors.OfflineModeIsEnabled():
            return f"{repo} is not in the cache, and HF_HUB_OFFLINE is set"
        case _:
            return f"{repo} is not in the cache and could not be downloaded ({one_line(error)})"
