"""A file of pins has headings, and indented under each the facts that must stay true of it."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASE = Path(__file__).with_name("v0.1.0")
KINDS = {str: "string", bool: "boolean", int: "number", float: "number"}
TAGS = {"object", "type", "code", "error_type", "finish_reason", "role"}  # programs branch on them


def pinned(name):
    pins = {}
    for line in (RELEASE / name).read_text().splitlines():
        if not line.startswith(" "):
            facts = pins[line] = []
        else:
            facts += line.split()
    return pins


def lost(name, found):
    """The headings and facts of that file which no longer hold."""
    gone = []
    for heading, facts in pinned(name).items():
        if heading in found:
            gone += [f"{heading}: {fact}" for fact in facts if fact not in found[heading]]
        else:
            gone.append(heading)
    return gone


def shape(value, path=""):
    """Each field of a JSON value, with its type."""
    if isinstance(value, dict):
        inner = [shape(each, f"{path}.{key}".replace(" ", "_")) for key, each in value.items()]
    elif isinstance(value, list):
        inner = [shape(each, f"{path}[]") for each in value]
    elif value is None:
        inner = []
    elif path.rpartition(".")[2] in TAGS:
        inner = [{f"{path}={value}"}]
    else:
        inner = [{f"{path}:{KINDS[type(value)]}"}]
    return {path}.union(*inner) - {""}
