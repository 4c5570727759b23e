"""`patch()`: routes `torch.vmap` through treevmap."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from treevmap.api import CALL, vmap
from treevmap.compat.replaceable import VMAP_IMPL
from treevmap.core.installs import PATCH
from treevmap.runner import History, Runner
from treevmap.seeds.stream import no_draws_if

# Only these options are allowed. The others would change what torch.vmap's callers get back.
_DEFAULTS = ("randomness", "chunk_size", "checkpoint", "progress", "mode", "compile", "group")


class Patch:
    """In force from its creation until `undo()`, or until the end of its `with` block."""

    def __init__(self, defaults: dict[str, Any]) -> None:
        self._defaults = defaults
        self._histories: dict[tuple[int, int | None], History] = {}
        PATCH.hold(self)

    def _vmap_impl(
        self,
        func: Callable[..., Any],
        in_dims: Any,
        out_dims: Any,
        randomness: Any,
        chunk_size: int | None,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        options = self._defaults | {"in_dims": in_dims, "out_dims": out_dims}
        if chunk_size is not None:
            options["chunk_size"] = chunk_size
        if randomness != "error":
            options["randomness"] = randomness
        mapped = vmap(func, **options)
        if self._defaults and not is_compiling():
            self._continue_history(func, vars(mapped)[CALL].runner, chunk_size)
        with no_draws_if(options.get("randomness", "error")):
            return mapped(*args, **kwargs)

    def _continue_history(self, func: object, runner: Runner, chunk_size: int | None) -> None:
        """Share one history among calls of `func`, as `_vmap_impl` makes a new runner each time."""
        if (key := (id(func), chunk_size)) not in self._histories:
            try:
                weakref.finalize(func, self._histories.pop, key, None)
            except TypeError:
                return
        runner.history = self._histories.setdefault(key, runner.history)

    def undo(self) -> None:
        PATCH.release(self)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


@PATCH.part
def _route() -> None:
    def to_latest_patch(original: Callable[..., Any]) -> Callable[..., Any]:
        def vmap_impl(*args: Any, **kwargs: Any) -> Any:
            patches: list[Any] = [*PATCH.holders]
            return (patches[-1]._vmap_impl if patches else original)(*args, **kwargs)

        return vmap_impl

    PATCH.replace(VMAP_IMPL, to_latest_patch)


def patch(**options: Any) -> Patch:
    """Route every `torch.vmap` in the process through treevmap, even if imported earlier.

    >>> import torch, treevmap, types
    >>> with treevmap.patch():
    ...     torch.vmap(lambda p: p.x + 1)(types.SimpleNamespace(x=torch.zeros(2)))
    tensor([1., 1.])

    `options` are defaults for every such call: `mode`, `chunk_size`, `randomness`, `checkpoint`,
    `compile`, `progress` or `group`. A caller's own `chunk_size` or `randomness` wins.

    Without `with`, it stays on until `.undo()` is called on the result.
    """
    for name in options:
        if name not in _DEFAULTS:
            raise TypeError(
                f"patch: {name} cannot be a default. These can: {', '.join(_DEFAULTS)}."
            )
    vmap(patch, **options)  # bad values are refused now
    return Patch(options)
