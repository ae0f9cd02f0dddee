"""Every command with every flag. In the pins, one that takes a value ends in "="."""

import re

import pytest

from tests.release.pins import pinned
from tests.server_process import command

COMMANDS = pinned("commands.txt")
UNITS = {"days", "s", "ms", "us", "ns"}
CHOICES = {
    "embed": {"text", "jsonl", "csv", "tsv", "parquet"},
    "bench": {"chat", "embeddings", "speech", *UNITS},
    "simulate": UNITS,
    "advise": UNITS,
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_takes_its_flags(name):
    """They are parsed before help is shown, so this holds for hidden ones too."""
    flags = [re.sub("=$", "=1", flag) for flag in COMMANDS[name]]
    done = command(name, *flags, "--help")
    assert done.returncode == 0, done.stderr
    assert f"headway {name}" in done.stdout
    offered = "|".join(re.findall(r"\w+(?:\|\w+)+", done.stdout)).split("|")
    assert CHOICES.get(name, set()) <= {*offered}


def test_help_does_not_excuse_an_unknown_flag():
    """Or the test above would prove nothing."""
    assert command("serve", "--no-such-flag", "--help").returncode == 2


def test_what_scripts_read():
    assert re.fullmatch(r"headway \d+\.\d+\S*\n", command("--version").stdout)
    assert re.search(r"^key: +hw_\S+\nhash: sha256:[0-9a-f]{64}$", command("key").stdout, re.M)


def test_embed_takes_its_key_from_the_environment(tmp_path, upstream):
    (file := tmp_path / "texts.txt").write_text("a\n")
    arguments = ("embed", file, "-o", tmp_path / "out.jsonl", "--url", upstream.url)
    assert command(*arguments, env={"HEADWAY_API_KEY": "mine"}).returncode == 0
    assert upstream.seen[-1].headers["authorization"] == "Bearer mine"


def test_a_failure_has_status_1(tmp_path):
    assert command("check", tmp_path / "absent.toml").returncode == 1
