"""Real text that every Python has: the sources and docstrings of its standard library."""

import ast
import random
import sysconfig
from pathlib import Path


def sources() -> list[str]:
    """The source of each top-level module, in alphabetical order."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return [path.read_text(encoding="utf-8", errors="replace") for path in paths]


def docstrings(count: int) -> list[str]:
    """A fixed random choice of docstrings of classes and functions. Most are short, and a few are very long."""
    modules, texts = sources(), {}
    random.Random(0).shuffle(modules)
    for source in modules:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and len(text := ast.get_docstring(node) or "") >= 40:
                texts[" ".join(text.split())] = None
        if len(texts) >= 4 * count:  # enough modules for a fair mix
            break
    return random.Random(0).sample(list(texts), min(count, len(texts)))
