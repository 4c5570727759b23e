"""The one table of all that treevmap installs in torch. Importing treevmap installs nothing.

The file that needs a kernel or a replaced name adds it to a row, with `@ROW.part`.
"""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.library import Library

from treevmap.compat.operators import Op, remove_kernels
from treevmap.compat.tracing import never_compiled

_lock = threading.RLock()


@dataclass(eq=False)
class Install:
    """Kernels and replaced names that go into torch as one. The docs show the first three fields.

    Ctrl-C can cut `install` or `remove` short at any line, so both can be repeated.
    """

    what: str
    when: str
    why: str
    stays: bool = True  # else it is installed only while someone holds it
    is_installed: bool = False
    parts: list[Callable[[], object]] = field(default_factory=list)
    holders: dict[object, object] = field(default_factory=dict)  # each with its frame, if any
    libraries: dict[tuple[str, str], Library] = field(default_factory=dict)
    originals: dict[tuple[object, str], object] = field(default_factory=dict)
    handlers: dict[tuple[Op, str], list[Any]] = field(default_factory=dict)  # see `override`

    def part(self, add: Callable[[], object]) -> None:
        """`install` will call `add`, which calls `add_kernel` or `replace`."""
        self.parts.append(add)

    def install(self) -> None:
        if self.is_installed:
            return
        with _lock:
            if not self.is_installed:
                self.remove()  # what an interrupted attempt has left
                for add in self.parts:
                    add()
                self.is_installed = True

    def remove(self) -> None:
        with _lock:
            self.is_installed = False
            for (owner, name), original in self.originals.items():
                setattr(owner, name, original)
            self.originals.clear()
            self.handlers.clear()
            while self.libraries:
                remove_kernels(self.libraries.popitem()[1])

    def hold(self, holder: object, frame: object = None) -> None:
        """Keep it installed until `release(holder)`, or until the call of `frame` fails."""
        with _lock:
            self.holders[holder] = frame
            self.install()

    def release(self, holder: object) -> None:
        with _lock:
            self.holders.pop(holder, None)
            if not self.holders:
                self.remove()

    def library(self, namespace: str, kind: str = "IMPL") -> Library:
        if (namespace, kind) not in self.libraries:
            self.libraries[namespace, kind] = Library(namespace, kind)
        return self.libraries[namespace, kind]

    def add_kernel(self, op: Op, key: str, kernel: Callable[..., Any]) -> None:
        """`kernel` gets the dispatch keys, and then the arguments of `op`."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that it overrides a kernel
            library = self.library(op.namespace)
            library.impl(op, never_compiled(kernel), key, with_keyset=True, allow_override=True)

    def replace(self, place: tuple[object, str], make: Callable[[Any], object]) -> None:
        """Set the attribute at `place` to `make(original)`."""
        owner, name = place
        own = vars(owner)  # getattr_static is slow, and some rows go in anew for each branch
        self.originals[place] = own[name] if name in own else inspect.getattr_static(owner, name)
        setattr(owner, name, make(self.originals[place]))


RULES = Install(
    what="Batching rules for ops, Functions and `torch.cond`, the ops `treevmap::below` and "
    "`treevmap::mark_trace`, `RNNBase.flatten_parameters`, `autocast.__enter__`, the set-up of a "
    "module's backward hooks, the entries to a backward pass, and the function that finds the "
    "keys of `torch.cond` and its kin",
    when="From the first call on",
    why="Ops that torch would loop over or get wrong; RNNs whose weights are mapped; "
    "hooks that would be skipped",
)
TRACED_RULES = Install(
    what="The rules for the dtypes of comparisons and `where`, as ordinary kernels",
    when="From the first map that is traced",
    why="A trace cannot switch on the key `TESTING_ONLY_GenericMode`, which they are under",
)
RANDOM_OPS = Install(
    what="Kernels for random ops under the key `VmapMode`",
    when="From the first call that has to see draws",
    why="Draws are repeated or forbidden for one thread alone",
)
STREAMS = Install(
    what="Kernels for random ops under the key `FuncTorchVmapMode`",
    when="From the first call with `seed=`, or in which auto mode branches on a draw",
    why="Each example draws from its own stream",
)
GENERATORS = Install(
    what="The methods by which a `torch.Generator` is seeded, saved and restored",
    when='From the first call with `seed=` or `randomness="different"`',
    why="A stream follows a restored state, and a seed inside the function is noticed",
)
VALUE_READS = Install(
    what="Kernels for `item`, `is_nonzero` and `squeeze` of mapped tensors",
    when="From the first call in auto mode",
    why="torch's own code asks for a value on which all examples agree",
)
AUTOCAST = Install(
    what="Kernels for autocast's ops under the key `TESTING_ONLY_GenericWrapper`",
    when="From the first call under autocast",
    why="Autocast has to see an op before vmap changes it",
)
LOOKUPS = Install(
    what="Kernels for in-place ops under the key `TESTING_ONLY_GenericWrapper`",
    when="From the first call that takes `x[i]` with a mapped scalar",
    why="`x[i]` is a copy, and has to follow writes as a view would",
)
HIDDEN_CALLS = Install(
    what="The names behind `Function.apply`, `checkpoint`, TorchScript calls and buffer hooks",
    when="While auto mode, a branch, a checkpoint, a derivative or a sharded call is running",
    why="No function mode sees these calls",
    stays=False,
)
GRAPH_ATTRIBUTES = Install(
    what="`Tensor.requires_grad`, `grad_fn`, `is_leaf` and `register_hook`",
    when="While strict mode runs a function whose code names one of them",
    why="vmap's wrapper hides the graph of a mapped tensor",
    stays=False,
)
GRAD_WITHOUT_GRAPH = Install(
    what="The function behind the backward pass of `torch.func.grad`",
    when="While a map keeps factors under `no_grad`",
    why="`torch.func.grad` would keep a graph that nothing can use",
    stays=False,
)
DYNAMO = Install(
    what="The method by which Dynamo traces `Function.apply`, "
    "and before torch 2.13 its cleanup of levels",
    when="From the first map that Dynamo traces",
    why="A Function of mapped tensors would lose its backward; "
    "a graph that raises would hide its error",
)
FSDP = Install(
    what="The method with which FSDP starts a forward pass",
    when="From the first call or derivative after FSDP is imported",
    why="A pass that FSDP would get wrong is refused while the model is still intact",
)
PATCH = Install(
    what="The function behind every `torch.vmap`",
    when="Within `patch()`",
    why="`torch.vmap` goes through treevmap",
    stays=False,
)
EXPLAIN = Install(
    what="Kernels for the ops that have no batching rule, and the `repr` of a mapped tensor",
    when="Within `explain()`",
    why="Hidden loops are timed, and a printed tensor names its examples",
    stays=False,
)
TABLE = (
    RULES,
    TRACED_RULES,
    RANDOM_OPS,
    STREAMS,
    GENERATORS,
    VALUE_READS,
    AUTOCAST,
    LOOKUPS,
    HIDDEN_CALLS,
    GRAPH_ATTRIBUTES,
    GRAD_WITHOUT_GRAPH,
    DYNAMO,
    FSDP,
    PATCH,
    EXPLAIN,
)


def release_all(frame: object) -> None:
    """Release what the failed call of `frame` holds, as Ctrl-C may have cut its `with`s short."""
    with contextlib.suppress(RuntimeError):  # once this thread no longer holds the lock
        while True:
            _lock.release()
    for row in [row for row in TABLE if not row.stays]:
        for holder in [*[h for h, owner in [*row.holders.items()] if owner is frame], None]:
            row.release(holder)  # None finishes a release that was cut short
