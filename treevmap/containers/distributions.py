"""`torch.distributions`: a distribution's `batch_shape` gains and loses the mapped dim."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, Wishart, constraints

from treevmap.containers.plain import attributes_of, set_attributes
from treevmap.internals import (
    BATCH_SHAPE_FIELD,
    DISTRIBUTION_EVENT_DIMS,
    WISHART_BATCH_DIMS_FIELD,
    transform_caches,
)
from treevmap.protocol import Children, as_is, register, with_item, without


def _event_dims(distribution: Distribution, name: str, value: Tensor) -> int:
    if name in DISTRIBUTION_EVENT_DIMS:
        return DISTRIBUTION_EVENT_DIMS[name]
    declared = getattr(type(distribution), "arg_constraints", None)
    constraint = declared.get(name) if isinstance(declared, dict) else None
    if constraint is not None and not constraints.is_dependent(constraint):
        return int(constraint.event_dim)
    if name == "df":
        return 0
    return max(len(distribution.event_shape), value.dim() - len(distribution.batch_shape))


def _expand(value: Tensor, batch_shape: torch.Size, event_dims: int) -> Tensor:
    event_shape = ((1,) * event_dims + tuple(value.shape))[value.dim() :]
    shape = (*batch_shape, *event_shape)
    return value if value.shape == shape else value.expand(shape)


def _broadcast(distribution: Distribution, name: str, value: Any) -> Any:
    """Give `value` the distribution's batch dims, so that one dim means the same in all fields."""
    batch_shape = distribution.batch_shape
    if isinstance(value, Tensor):
        return _expand(value, batch_shape, _event_dims(distribution, name, value))
    if isinstance(value, Distribution) and value.batch_shape[: len(batch_shape)] != batch_shape:
        is_smaller = len(value.batch_shape) <= len(batch_shape)
        return value.expand(batch_shape) if is_smaller else value
    if isinstance(value, Transform):
        fields = {k: _broadcast(distribution, "", v) for k, v in _transform_fields(value).items()}
        return _rebuild(fields, type(value))
    if type(value) is list:
        return [_broadcast(distribution, "", item) for item in value]
    return value


def _flatten(distribution: Distribution) -> tuple[Children, Any]:
    fields = attributes_of(distribution)
    batch_shape = fields.pop(BATCH_SHAPE_FIELD)
    fields.pop(WISHART_BATCH_DIMS_FIELD, None)
    # A relaxed distribution has one temperature for its whole batch.
    fixed = {"temperature": fields.pop("temperature")} if "temperature" in fields else {}
    children = {name: _broadcast(distribution, name, value) for name, value in fields.items()}
    return children, (tuple(batch_shape), type(distribution), fixed)


def _rebuild(fields: dict[str, Any], cls: type) -> Any:
    return set_attributes(object.__new__(cls), fields)


def _unflatten(children: dict[str, Any], meta: Any) -> Any:
    batch_shape, cls, fixed = meta
    fields = {**children, **fixed, BATCH_SHAPE_FIELD: torch.Size(batch_shape)}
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
