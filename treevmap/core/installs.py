"""The one table of all that treevmap installs in torch. Importing treevmap installs nothing.

A file that needs a kernel or a replaced name registers it with `Install.part`.
docs/architecture.md says what each install holds, when it is installed, and why.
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

Test = Callable[[Any, Any], bool]  # of an op's args and kwargs
Handler = Callable[[Op, Any, Any], Any]
Handlers = list[tuple[Handler, Test | None]]
_lock = threading.RLock()


@dataclass(eq=False)
class Install:
    """Kernels and replaced names that go into torch as one.

    Ctrl-C can cut `install` or `remove` short at any line, so both can be repeated.
    """

    stays: bool = True  # if False, it is installed only between `hold` and `release`
    is_installed: bool = False
    parts: list[Callable[[], object]] = field(default_factory=list)
    holders: dict[object, object] = field(default_factory=dict)  # each holder's frame, or None
    libraries: dict[tuple[str, str], Library] = field(default_factory=dict)
    originals: dict[tuple[object, str], object] = field(default_factory=dict)
    handlers: dict[tuple[Op, str], Handlers] = field(default_factory=dict)  # see `override`

    def part(self, add: Callable[[], object]) -> None:
        """Register `add`, which `install` will call. It should call `add_kernel` or `replace`."""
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
        own = vars(owner)  # getattr_static is slow, and some installs recur for each branch
        self.originals[place] = own[name] if name in own else inspect.getattr_static(owner, name)
        setattr(owner, name, make(self.originals[place]))


RULES = Install()
TRACED_RULES = Install()
FACTORS = Install()
RANDOM_OPS = Install()
STREAMS = Install()
GENERATORS = Install()
VALUE_READS = Install()
AUTOCAST = Install()
LOOKUPS = Install()
HIDDEN_CALLS = Install(stays=False)
GRAPH_ATTRIBUTES = Install(stays=False)
GRAD_WITHOUT_GRAPH = Install(stays=False)
DYNAMO = Install()
FSDP = Install()
PATCH = Install(stays=False)
EXPLAIN = Install(stays=False)
TABLE = (
    RULES,
    TRACED_RULES,
    FACTORS,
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
    """Release the lock and installs of a failed call, as Ctrl-C may have skipped its cleanup."""
    with contextlib.suppress(RuntimeError):  # raised once this thread no longer holds the lock
        while True:
            _lock.release()
    for install in [install for install in TABLE if not install.stays]:
        for holder in [*[h for h, owner in [*install.holders.items()] if owner is frame], None]:
            install.release(holder)  # releasing None finishes a removal that was interrupted
