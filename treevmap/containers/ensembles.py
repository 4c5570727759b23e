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

    __slots__ = ("_common_paths", "_member_count")
    _common_paths: tuple[Path, ...]
    _member_count: int

    def __init__(self, stacked: nn.Module, size: int, common: tuple[Path, ...]) -> None:
        super().__init__(stacked)
        object.__setattr__(self, "_member_count", size)
        object.__setattr__(self, "_common_paths", common)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ensemble, (self.viewed, self._member_count, self._common_paths)

    def __len__(self) -> int:
        return self._member_count

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError("A stack of modules has no items. treevmap.unstack gives its members.")

    def extra_repr(self) -> str:
        return f"{self._member_count} x {type(self.viewed).__name__}({self.viewed.extra_repr()})"

    def train(self, mode: bool = True) -> Self:
        self.viewed.train(mode)
        return self

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A stack of modules cannot be called. Map over its members, as in "
            "treevmap.vmap(lambda member: member(x))(ensemble)."
        )


def common_parts(ensemble: Ensemble, container_of: Any) -> list[object]:
    """The objects that are currently at the ensemble's common paths, which all members share."""
    found = []
    for path in ensemble._common_paths:
        part: object = ensemble.viewed
        for key in path:
            container: Container | None = container_of(part)
            part = None if container is None else by_key(container.flatten(part)[0]).get(key)
        found.append(part)
    return found


register(
    Ensemble,
    lambda ensemble: ({"": ensemble.viewed}, (len(ensemble), ensemble._common_paths)),
    lambda children, meta: Ensemble(children[""], *meta),
    batch_shape=lambda meta: meta[:1],
    remove_dim=lambda meta, dim: meta,
    insert_dim=lambda meta, dim, size: meta,
    share=as_is,
    stack=lambda members, dim: nn.ModuleList(members),
)
