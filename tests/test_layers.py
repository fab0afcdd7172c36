"""A folder imports only from the rows above it."""

import ast
from pathlib import Path

import rlbuffers as rb

ROWS = [
    ["core"],
    ["native"],
    ["schema"],
    ["buffers"],
    ["sampling", "replay", "learning", "runs"],
    ["datasets", "interop", "cluster"],
    ["recipes"],
    ["cli"],
]
ROW = {folder: row for row, folders in enumerate(ROWS) for folder in folders}


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, folder, *_ = (prefix + alias.name + ".").split(".")
                if package == "rlbuffers":
                    yield folder if folder in ROW else "datasets"  # the top level gathers the rows down to here


def test_imports_go_upwards():
    wrong = [
        f"{path.parent.name}/{path.name} imports {folder}"
        for path in Path(rb.__file__).parent.glob("*/*.py")
        for folder in imported_folders(path)
        if folder != path.parent.name and ROW[folder] >= ROW[path.parent.name]
    ]
    assert wrong == []
