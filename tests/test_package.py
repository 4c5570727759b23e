import ast
import collections
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import treevmap
from treevmap.compat import check

PACKAGE = Path(treevmap.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text()
    for path in PACKAGE.rglob("*.py")
    if path.name != "__init__.py"
}
# From the top down. A module may import from its own layer and from those below.
LAYERS = [
    *(
        "report",
        "transforms",
        "flow",
        "api",
        "call",
        "traced",
        "datasets",
        "ranks",
        "runner",
        "options",
        "compile",
        "auto",
        "pipeline",
    ),
    *("members", "rules", "factored", "seeds", "watch", "containers", "core", "compat"),
]


def imports_of(source):
    """Those at the top: an import for types alone, or within a function, may go upward."""
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    names = {node.module for node in nodes}
    return SOURCES.keys() & names.union(f"{n.module}.{a.name}" for n in nodes for a in n.names)


def layer_of(module):
    return module.split(".")[1]


def folder_of(module):
    return module.removeprefix("treevmap.").removeprefix("pipeline.").split(".")[0]


def layers_that_import(*layers):
    return {
        folder_of(name)
        for name, source in SOURCES.items()
        if any(folder_of(other) in layers for other in imports_of(source))
    } - set(layers)


def test_imports_run_one_way():
    graph = {name: imports_of(source) for name, source in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
    assert {layer_of(name) for name in graph} <= set(LAYERS)
    for name, imported in graph.items():
        above = LAYERS[: LAYERS.index(layer_of(name))]
        assert not [other for other in imported if layer_of(other) in above], name


def test_the_flat_layers_know_no_trees_and_few_know_the_options():
    assert not layers_that_import("bind", "containers") & {"chunks", "collect", "core"}
    assert "execute" not in layers_that_import("bind")
    assert "chunks" not in layers_that_import("collect")
    assert layers_that_import("options") <= {
        "api",
        "call",
        "runner",
        "traced",
        "datasets",
        "ranks",
        "transforms",
        "flow",
    }


def test_the_core_types_have_no_field_of_any_type():
    for name, source in SOURCES.items():
        fields = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.AnnAssign)]
        if layer_of(name) == "core" or name.endswith(".frame"):
            assert not [ast.unparse(f) for f in fields if "Any" in ast.unparse(f.annotation)], name


def test_private_torch_names_live_in_one_package():
    users = [
        name for name, source in SOURCES.items() if re.search(r"torch[\w.]*\._[a-zA-Z]", source)
    ]
    assert {layer_of(name) for name in users} == {"compat"}


def test_the_api_page_lists_every_public_name():
    page = (Path(__file__).parent.parent / "docs/api.md").read_text()
    assert [name for name in treevmap.__all__ if name not in page] == []


def test_every_public_function_has_an_example():
    functions = [getattr(treevmap, name) for name in treevmap.__all__ if name.islower()]
    assert functions and [f.__name__ for f in functions if ">>> " not in f.__doc__] == []


def test_a_missing_private_name_says_which_versions_work():
    program = "import torch; del torch._C._swap_tensor_impl; import treevmap"
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "ImportError" in error and "torch._C._swap_tensor_impl" in error
    assert "works with torch 2.11 to 2.16" in error


def private_names_in_functions():
    """Read from the syntax, whereas the check reads bytecode. Import fetches all other names."""
    for module, source in SOURCES.items():
        if layer_of(module) != "compat" or module == check.__name__:
            continue
        kinds = ast.FunctionDef, ast.Lambda
        for function in [n for n in ast.walk(ast.parse(source)) if isinstance(n, kinds)]:
            for node in ast.walk(function):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                    if re.match("_[a-zA-Z]", node.attr) and repr(node.attr) not in ast.unparse(
                        function
                    ):
                        yield ast.unparse(node)
                elif isinstance(node, ast.ImportFrom) and "._" in node.module:
                    yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_private_name_is_checked():
    paths, attributes = check.names_in_use()
    checked = attributes | {part for path in paths for part in path.split(".")}
    used = {*private_names_in_functions()}
    assert len(used) > 50
    assert {name for name in used if name.rpartition(".")[2] not in checked} == set()
    # If this fails for an attribute, add the class that has it to `check._owners`.
    assert check.missing_names(with_attributes=True) == []


@pytest.mark.parametrize(
    "path",
    [
        "torch._C._current_graph_task_id",
        "torch._functorch.apis.vmap_impl",
        "torch._guards.TracingContext.try_get",
        "torch.library.Library._destroy",
        "torch.distributions.transforms._InverseTransform",
    ],
)
def test_the_check_misses_no_kind_of_name(path, monkeypatch):
    monkeypatch.delattr(path)
    (missing,) = check.missing_names(with_attributes=True)
    assert path.endswith(missing)


def test_names_in_the_compiler_are_checked_without_importing_it():
    program = (
        "import sys, torch; from treevmap.compat.check import _exists;"
        "names = ['_inductor.compile_fx.compile_fx', '_inductor.lowering.no_1', '_inductor.no_2'];"
        "print(*[_exists(f'torch.{name}') for name in names], 'torch._inductor' in sys.modules)"
    )
    found = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert found == "True False False False\n"


def test_no_three_files_have_one_name():
    names = collections.Counter(name.rpartition(".")[2] for name in SOURCES)
    assert max(names.values()) < 3


def test_only_the_frame_holds_state_for_a_thread():
    users = [
        n
        for n, s in SOURCES.items()
        if re.search(r"threading\.local|ContextVar|set_thread_value", s)
    ]
    assert {layer_of(name) for name in users} == {"core", "compat"}
