"""A folder imports only from the rows above it, and no files import each other in a circle."""

import ast
import graphlib
from pathlib import Path

import rlbuffers as rb

ROWS = [
    ["core"],
    ["native"],
    ["schema"],
    ["buffers"],
    ["workers"],
    ["envs"],
    ["sampling", "replay", "learning", "runs"],
    ["datasets", "interop", "cluster"],
    ["recipes"],
    ["cli"],
]
ROW = {folder: row for row, folders in enumerate(ROWS) for folder in folders}


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import, which this test cannot follow"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, folder, *_ = (prefix + alias.name + ".").split(".")
                if package == "rlbuffers":
                    yield folder if folder in ROW else "datasets"  # the top level gathers the rows down to here


def test_imports_go_upwards():
    root = Path(rb.__file__).parent
    files = [path.relative_to(root) for path in root.glob("*/**/*.py")]
    wrong = [
        f"{path} imports {folder}"
        for path in files
        for folder in imported_folders(root / path)
        if folder != path.parts[0] and ROW[folder] >= ROW[path.parts[0]]
    ]
    assert wrong == []


def imported_modules(path, modules):
    """Imports inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def test_no_files_import_each_other_in_a_circle():
    root = Path(rb.__file__).parent
    modules = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.rglob("*.py")
    }
    imports = {name: set(imported_modules(path, modules)) & modules.keys() for name, path in modules.items()}
    graphlib.TopologicalSorter(imports).prepare()  # raises a CycleError that lists the circle


def test_every_folder_of_code_is_packaged():
    root = Path(rb.__file__).parent
    assert [path for path in root.rglob("*.py") if not path.with_name("__init__.py").exists()] == []
