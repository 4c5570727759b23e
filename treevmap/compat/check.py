"""Checks that torch has the private names that the other files of this folder use.

The names are read from the code of those files, so a new name needs no entry here. The exception
is an attribute of a new kind of object: add that kind to `_owners`.
"""

import contextlib
import dis
import importlib
import operator
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

_MISSING = object()
_IS_TESTED = torch.__version__.partition("+")[0] in ("2.11.0", "2.13.0", "2.16.0")
_is_private = re.compile(r"_[a-zA-Z]\w*").fullmatch
_is_field = re.compile(r"_[a-z]\w*").fullmatch
# Names that only some releases of torch have or need. True if this release can do without.
_UNUSED = {
    "_bind_default_args": torch.__version__ < "2.16",
    "pop_dynamic_layer_stack_and_undo_to_depth": torch.__version__ >= "2.13",
    **dict.fromkeys(  # TorchScript's
        ("_jit_debug_module_iterators", "_c", "_get_method", "_method_names", "_construct"),
        torch.__version__ >= "2.14",
    ),
}


def missing_names(with_attributes: bool = not _IS_TESTED) -> list[str]:
    """The private names that we use and this torch lacks.

    Attributes of objects, such as `tensor._version`, are checked only if `with_attributes` is set.
    """
    try:
        paths, attributes = names_in_use()
    except (ImportError, AttributeError) as error:  # for a name that a file fetches on import
        return [str(error)]
    missing = {path for path in paths if not _exists(path)}
    if with_attributes:
        missing |= attributes - {name for owner in _owners() for name in _attributes_of(owner)}
    return sorted(name for name in missing if not _UNUSED.get(name.rpartition(".")[2]))


def names_in_use() -> tuple[set[str], set[str]]:
    """The private names that this folder uses: dotted paths in torch, and attributes of objects."""
    names: set[str] = set()
    for file in pkgutil.iter_modules(sys.modules[__package__].__path__):
        module: Any = importlib.import_module(f"{__package__}.{file.name}")
        if module.__name__ == __name__:
            continue
        names.update(_replaced_by(module))
        top = module.__spec__.loader.get_code(module.__name__)
        for code in _codes_in(top):
            strings = {*filter(_is_field, _strings_in(code.co_consts))}
            # Code that asks whether torch has a name can do without it.
            optional = set() if {"hasattr", "getattr"}.isdisjoint(code.co_names) else strings
            used = strings - {*code.co_names}  # an import spells its names as strings too
            foreign = ".".join({*code.co_names} - vars(module).keys()).split(".")
            if code is not top and any(map(_is_private, foreign)):  # disassembling is slow
                used.update(_read_by(code, module))
            names.update(name for name in used if name.rpartition(".")[2] not in optional)
    paths = {name for name in names if "." in name}
    return paths, names - paths - {path.rpartition(".")[2] for path in paths}


def _replaced_by(module: ModuleType) -> Iterator[str]:
    """The dotted paths of the module's `(owner, "name")` constants, which name what we patch."""
    for key, value in vars(module).items():
        if key.isupper() and type(value) is tuple:
            match value:
                case (ModuleType(__name__=owner), str(name)):
                    yield f"{owner}.{name}"
                case (owner, str(name)) if not isinstance(owner, str):
                    getattr(owner, name)  # no dotted path to check later, so raise now if missing


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _strings_in(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, (tuple, frozenset)):
            yield from _strings_in(constant)
        elif isinstance(constant, str):
            yield constant


def _read_by(code: CodeType, module: ModuleType) -> Iterator[str]:
    """The private torch paths that `code` reads or imports, and the private attributes it reads."""
    path = source = ""
    for step in dis.get_instructions(code):
        kind, name = step.opname, step.argval
        if kind in ("LOAD_GLOBAL", "LOAD_NAME"):
            root = vars(module).get(name)
            path = root.__name__ if isinstance(root, ModuleType) else ""
        elif kind in ("LOAD_ATTR", "LOAD_METHOD") and path:
            path += f".{name}"
        elif kind in ("LOAD_ATTR", "LOAD_METHOD") and _is_private(name):
            yield name
        elif kind == "IMPORT_NAME":
            path = source = name
        elif kind == "IMPORT_FROM":
            path = f"{source}.{name}"
        elif kind.startswith("LOAD_FAST") and name == "torch":  # bound by an import in the function
            path = name
        elif kind != "EXTENDED_ARG":
            path = ""
        if path.startswith("torch.") and "._" in path:
            yield path


def _exists(path: str) -> bool:
    """Whether torch has the dotted `path`.

    Modules that are not loaded are searched as source, as Dynamo and Inductor are slow to import.
    """
    parts = path.split(".")
    found: Any = torch
    for depth, name in enumerate(parts[1:], 2):
        if (module := sys.modules.get(".".join(parts[:depth]))) is not None:
            found = module
        elif isinstance(found, ModuleType) and name not in vars(found) and _is_file(found, name):
            return _is_in_source(found.__path__, parts[depth - 1 :])
        elif (found := getattr(found, name, _MISSING)) is _MISSING:
            return False
    return True


def _is_file(package: ModuleType, name: str) -> bool:
    return PathFinder.find_spec(name, [*vars(package).get("__path__", ())]) is not None


def _is_in_source(folders: Iterable[str], parts: list[str]) -> bool:
    """Follow `parts` through module files, then look for the next part in the last one's source."""
    source = None
    for name in parts:
        if (spec := PathFinder.find_spec(name, [*folders])) is None:
            is_readable = source is not None and source.endswith(".py")
            return not is_readable or _has_word(Path(str(source)).read_bytes(), name)
        folders, source = spec.submodule_search_locations or (), spec.origin
    return True


def _has_word(text: bytes, word: str) -> bool:
    """Whether `text` has `word`. A star import counts as a match, as it may bring in any name."""
    return b"import *" in text or re.search(rf"{word}\b".encode(), text) is not None


def _owners() -> list[object]:
    """The kinds of object whose private attributes this folder uses."""
    paths = [
        *("Tensor", "UntypedStorage", "Generator", "library.Library", "_ops.OpOverload"),
        *("nn.Module", "nn.RNNBase", "autograd.graph.Node", "autograd.function.BackwardCFunction"),
        *("distributions.Bernoulli", "distributions.Wishart", "distributions.Transform"),
        *("distributions.LowRankMultivariateNormal", "ops.aten", "autograd.Function"),
        *("jit.RecursiveScriptModule", "_C.ScriptModule"),
    ]
    owners = []
    for path in paths:
        # If torch lacks this owner, the check reports its attributes as missing.
        with contextlib.suppress(AttributeError):
            owners.append(operator.attrgetter(path)(torch))
    return owners


def _attributes_of(owner: object) -> Iterator[str]:
    """The attribute names of `owner`, including those that its methods may set on an instance."""
    yield from dir(owner)
    for cls in getattr(owner, "__mro__", ()) if isinstance(owner, type) else ():
        yield from vars(cls).get("__annotations__", ())
        for method in vars(cls).values():
            if isinstance(method, FunctionType):
                yield from method.__code__.co_names
