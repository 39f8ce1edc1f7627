"""Every library that the package imports is declared, as a dependency or in an extra."""

import re
import sys
import tomllib

from helpers import ROOT

DISTRIBUTIONS = {"PIL": "pillow", "nrrd": "pynrrd", "yaml": "pyyaml"}
IMPORT = re.compile(
    r"""^\ *(?:import\ (\w+)[\w.]*(?:\ as\ \w+)?(?:\ \ \#.*)?$ | from\ (\w+)[\w.]*\ import\ )
    | (?<![\w.])(?:require|require_library|importlib\.import_module)\(\s*"(\w+)""",
    re.MULTILINE | re.VERBOSE,
)


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = {re.match(r"[\w-]+", each)[0] for group in groups for each in group}
    texts = (path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    modules = {"".join(found) for text in texts for found in IMPORT.findall(text)}
    modules -= {"packhorse", *sys.stdlib_module_names}
    assert modules >= {"awkward", "llvmlite", "nrrd", "torchmetrics"}  # One of each form.
    assert {DISTRIBUTIONS.get(name, name).replace("_", "-") for name in modules} - declared == set()
