import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import treevmap

PACKAGE = Path(treevmap.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text()
    for path in PACKAGE.rglob("*.py")
    if path.name != "__init__.py"
}
LAYERS = ["api", "call", "runners", "options", "chunks", "tree", "containers", "protocol"]


def imports_of(source):
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    names = {node.module for node in nodes}
    return SOURCES.keys() & names.union(f"{n.module}.{a.name}" for n in nodes for a in n.names)


def test_imports_run_one_way():
    graph = {name: imports_of(source) for name, source in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
    for name, imported in graph.items():
        if (layer := name.split(".")[1]) in LAYERS:
            above = LAYERS[: LAYERS.index(layer)]
            assert not [other for other in imported if other.split(".")[1] in above], name


def test_private_torch_names_live_in_one_module():
    users = [
        name for name, source in SOURCES.items() if re.search(r"torch[\w.]*\._[a-zA-Z]", source)
    ]
    assert users == ["treevmap.internals"]


def test_the_api_page_lists_every_public_name():
    page = (Path(__file__).parent.parent / "docs/api.md").read_text()
    assert [name for name in treevmap.__all__ if name not in page] == []


def test_a_missing_private_name_says_which_versions_work():
    program = "import torch; del torch._C._functorch._unwrap_batched; import treevmap"
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "ImportError" in error and "works with torch 2.11 to 2.16" in error
