"""A search for a class name must find one thing."""

import ast
from collections import Counter
from pathlib import Path

import headway


def test_no_class_name_is_defined_twice():
    files = Path(headway.__file__).parent.rglob("*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert names["Engine"] == 1
    assert [name for name, count in names.items() if count > 1] == []
