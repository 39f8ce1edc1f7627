"""Rules for the source as a whole, which keep it easy to enter."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import packhorse as ph
from packhorse.sources.base import Source

TOP = Path(ph.__file__).parent
TREES = {
    ".".join(path.relative_to(TOP.parent).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in sorted(TOP.rglob("*.py"))
}
CLASSES = [
    (module, node)
    for module, tree in TREES.items()
    for node in ast.walk(tree)
    if isinstance(node, ast.ClassDef)
]


def imports_of(node):
    """The modules that some code imports when it runs, within functions too."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ImportFrom):
            names = (f"{child.module}.{alias.name}" for alias in child.names)
            yield from (name if name in TREES else child.module for name in names)
        elif not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from imports_of(child)


def test_no_modules_import_each_other():
    graph = {module: set(imports_of(tree)) & TREES.keys() for module, tree in TREES.items()}
    assert "packhorse.sources.arrow_rows" in graph["packhorse.sources.root"]  # That one is lazy.
    graphlib.TopologicalSorter(graph).prepare()


def test_a_class_name_is_defined_once():
    names = Counter(node.name.lstrip("_") for _, node in CLASSES)
    assert [name for name, times in names.items() if times > 1] == []


def test_a_source_has_few_members():
    assert len([name for name in vars(Source) if not name.startswith("_")]) <= 10


def test_only_its_own_package_tests_the_class_of_a_source():
    homes = {"Source": "sources"}
    for _ in range(8):  # Each round finds one more generation of subclasses.
        homes |= {
            node.name: module.split(".")[1]
            for module, node in CLASSES
            if homes.keys() & set(map(ast.unparse, node.bases))
        }
    assert homes["Slices"] == "scans"
    found = [
        (module, name.id)
        for module, tree in TREES.items()
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and getattr(call.func, "id", None) == "isinstance"
        for name in ast.walk(call.args[1])
        if isinstance(name, ast.Name) and homes.get(name.id) not in (None, module.split(".")[1])
        if name.id != "Source"
    ]
    assert found == []
