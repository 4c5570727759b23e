"""`torch.distributions`: a distribution's `batch_shape` gains and loses the mapped dim."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import (
    Distribution,
    Transform,
    TransformedDistribution,
    Wishart,
    constraints,
)
from torch.distributions.relaxed_categorical import ExpRelaxedCategorical

from treevmap.compat.containers import (
    BATCH_SHAPE_FIELD,
    DISTRIBUTION_EVENT_DIMS,
    PARAMETER_ALIAS_FIELD,
    WISHART_BATCH_DIMS_FIELD,
    transform_caches,
)
from treevmap.compat.tracing import constant_while_tracing
from treevmap.containers.plain import attributes_of, set_attributes
from treevmap.containers.protocol import Children, as_is, register, with_item, without

_TWINS = ("probs", "logits")
_DERIVED = (*_TWINS, PARAMETER_ALIAS_FIELD)


@constant_while_tracing
def _declared_event_dims(cls: type, name: str) -> int | None:
    declared = getattr(cls, "arg_constraints", None)
    constraint = declared.get(name) if isinstance(declared, dict) else None
    if constraint is None or constraints.is_dependent(constraint):
        return DISTRIBUTION_EVENT_DIMS.get(name)
    return int(constraint.event_dim)


def _broadcast(value: Any, batch_shape: torch.Size, event_dims: int) -> Any:
    """Give `value` the distribution's batch dims, so that one dim means the same in all fields."""
    if isinstance(value, Tensor):
        event_dims = max(event_dims, value.dim() - len(batch_shape))
        shape = (*batch_shape, *((1,) * event_dims + tuple(value.shape))[value.dim() :])
        return value if value.shape == shape else value.expand(shape)
    if isinstance(value, Distribution) and value.batch_shape[: len(batch_shape)] != batch_shape:
        is_smaller = len(value.batch_shape) <= len(batch_shape)
        return value.expand(batch_shape) if is_smaller else value
    if isinstance(value, Transform):
        fields = _transform_fields(value).items()
        return _rebuild({k: _broadcast(v, batch_shape, event_dims) for k, v in fields}, type(value))
    if type(value) is not list:
        return value
    items = []
    for item in value:
        items.append(_broadcast(item, batch_shape, event_dims))
        if isinstance(item, Transform):  # a chain may reshape its events
            event_dims += item.codomain.event_dim - item.domain.event_dim
    return items


def _flatten(distribution: Distribution) -> tuple[Children, Any]:
    cls, fields = type(distribution), attributes_of(distribution)
    batch_shape = fields.pop(BATCH_SHAPE_FIELD)
    fields.pop(WISHART_BATCH_DIMS_FIELD, None)
    # Keep whichever of probs and logits was given. The other is a cache, which only some examples
    # may have filled.
    alias = fields.get(PARAMETER_ALIAS_FIELD)
    given = next((name for name in _TWINS if name in fields and fields[name] is alias), None)
    if given is not None:
        fields = {k: v for k, v in fields.items() if k == given or k not in _DERIVED}
    # Do not map this class's temperature: its methods need a single one for the whole batch.
    fixed = {"temperature": fields.pop("temperature")} if cls is ExpRelaxedCategorical else {}
    for name, value in fields.items():
        event_dims = _declared_event_dims(cls, name)
        if name == "transforms" and isinstance(distribution, TransformedDistribution):
            base = distribution.base_dist
            event_dims = len(base.batch_shape + base.event_shape) - len(batch_shape)
        elif event_dims is None:
            event_dims = len(distribution.event_shape)
        fields[name] = _broadcast(value, batch_shape, event_dims)
    return fields, (tuple(batch_shape), cls, fixed, given)


def _rebuild(fields: dict[str, Any], cls: type) -> Any:
    return set_attributes(object.__new__(cls), fields)


def _unflatten(children: dict[str, Any], meta: Any) -> Any:
    batch_shape, cls, fixed, given = meta
    fields = {**children, **fixed, BATCH_SHAPE_FIELD: torch.Size(batch_shape)}
    if given is not None:
        fields[PARAMETER_ALIAS_FIELD] = fields[given]
    if issubclass(cls, Wishart):
        fields[WISHART_BATCH_DIMS_FIELD] = [-1 - dim for dim in range(len(batch_shape))]
    return _rebuild(fields, cls)


def _transform_fields(transform: Transform) -> dict[str, Any]:
    return attributes_of(transform) | transform_caches(transform)


register(
    Distribution,
    _flatten,
    _unflatten,
    batch_shape=lambda meta: meta[0],
    remove_dim=lambda meta, dim: (without(meta[0], dim), *meta[1:]),
    insert_dim=lambda meta, dim, size: (with_item(meta[0], dim, size), *meta[1:]),
    share=as_is,
)
register(Transform, lambda t: (_transform_fields(t), type(t)), _rebuild, share=as_is)
