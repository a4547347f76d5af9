"""The parts of the package import each other in the order that docs/architecture.md gives."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "slicewise"
ORDER = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.MULTILINE)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): set(imports_of(path))
    for path in PACKAGE.rglob("*.py")
    if path.name != "__init__.py"
}


def part(module):
    return module.split(".")[1]


def test_the_table_lists_every_part():
    assert sorted(ORDER) == sorted({part(module) for module in FILES})


def test_imports_point_down_the_table():
    upward = [
        (module, target)
        for module, targets in FILES.items()
        for target in targets & FILES.keys()
        if ORDER.index(part(target)) < ORDER.index(part(module))
    ]
    assert upward == []


def test_no_files_import_each_other():
    graph = {module: targets & FILES.keys() for module, targets in FILES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)  # a cycle raises


def test_one_file_imports_lightning():
    users = [module for module, targets in FILES.items() if any("lightning" in target for target in targets)]
    assert users == ["slicewise.bridge.packages"]


def test_lightning_is_known_to_the_top_parts_alone():
    users = {part(module) for module, targets in FILES.items() if "slicewise.bridge.packages" in targets}
    assert users == {"strategies", "callbacks", "bridge"}
