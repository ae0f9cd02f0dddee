"""Loading a checkpoint's tokenizer."""

from pathlib import Path

from tokenizers import Tokenizer, normalizers
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

from headway.checkpoints.files import read_json
from headway.errors import SetupError


def load_tokenizer(folder: Path, *, lower_case: bool) -> Tokenizer:
    """It neither pads nor truncates, whatever its file says."""
    if (folder / "tokenizer.json").exists():
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    elif (folder / "vocab.txt").exists():
        tokenizer = _from_vocabulary(folder)
    else:
        raise SetupError(f"{folder} has no tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if lower_case:
        rest = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
    return tokenizer


def _from_vocabulary(folder: Path) -> Tokenizer:
    settings = read_json(folder / "tokenizer_config.json", {})
    built = BertWordPieceTokenizer(
        str(folder / "vocab.txt"),
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )
    return Tokenizer.from_str(built.to_str())
