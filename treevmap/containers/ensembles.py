"""One module that holds the stacked tensors of many."""

from typing import Any, NoReturn, Self

from torch import nn

from treevmap.compat.containers import ModuleView
from treevmap.containers.protocol import Container, as_is, by_key, register

Path = tuple[object, ...]  # the keys that lead from a module to something within it


class Ensemble(ModuleView):
    """What `stack` makes of modules. It has a member's attributes, with a new dim 0 in each tensor.

    Whatever is at the paths in `common` belongs to all members at once, and is not stacked.
    """

    __slots__ = ("common", "size")
    common: tuple[Path, ...]
    size: int

    def __init__(self, stacked: nn.Module, size: int, common: tuple[Path, ...]) -> None:
        super().__init__(stacked)
        object.__setattr__(self, "size", size)
        object.__setattr__(self, "common", common)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ensemble, (self.viewed, self.size, self.common)

    def __len__(self) -> int:
        return self.size

    def extra_repr(self) -> str:
        return f"{self.size} x {type(self.viewed).__name__}({self.viewed.extra_repr()})"

    def train(self, mode: bool = True) -> Self:
        self.viewed.train(mode)
        return self

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A stack of modules cannot be called. Map over its members, as in "
            "treevmap.vmap(lambda member: member(x))(ensemble)."
        )


def common_parts(ensemble: Ensemble, container_of: Any) -> list[object]:
    """What is now at the common paths."""
    found = []
    for path in ensemble.common:
        part: object = ensemble.viewed
        for key in path:
            container: Container | None = container_of(part)
            part = None if container is None else by_key(container.flatten(part)[0]).get(key)
        found.append(part)
    return found


register(
    Ensemble,
    lambda ensemble: ({"": ensemble.viewed}, (ensemble.size, ensemble.common)),
    lambda children, meta: Ensemble(children[""], *meta),
    batch_shape=lambda meta: meta[:1],
    remove_dim=lambda meta, dim: meta,
    insert_dim=lambda meta, dim, size: meta,
    share=as_is,
    stack=lambda members, dim: nn.ModuleList(members),
)
