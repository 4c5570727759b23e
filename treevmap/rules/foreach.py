"""The `_foreach` ops of optimizers and gradient clipping, as the plain op on each tensor."""

from typing import Any

import torch
from torch import Tensor

from treevmap.compat.operators import ABOVE_TRANSFORMS, Op, aten_names, aten_op
from treevmap.core.installs import RULES
from treevmap.core.kernels import override
from treevmap.rules.registry import is_any_batched

_PREFIX = "aten::_foreach_"
_PLAIN_NAMES = {  # `_foreach` ops whose single-tensor op has another name
    "norm": "linalg_vector_norm",
    "maximum": "clamp_min",
    "minimum": "clamp_max",
    "maximum_": "clamp_min_",
    "minimum_": "clamp_max_",
}


def _each(op: Op, args: Any, kwargs: Any) -> Any:
    name = op.name().removeprefix(_PREFIX).partition(".")[0]
    plain = getattr(torch.ops.aten, _PLAIN_NAMES.get(name, name), None)
    if plain is None or not is_any_batched(args):
        return NotImplemented
    lists = [arg for arg in args if isinstance(arg, list)]
    if len({*map(len, lists)}) > 1:
        raise RuntimeError(f"vmap: the lists given to {op.name()} differ in length.")
    results = []
    for index in range(len(lists[0])):
        values, keywords = [arg[index] if isinstance(arg, list) else arg for arg in args], kwargs
        # The fourth argument is the factor. If it is a tensor, it has one for each list entry.
        if name.startswith("addc") and len(values) > 3:
            factor = values.pop()
            keywords = {"value": factor[index].item() if isinstance(args[3], Tensor) else factor}
        elif name == "norm" and len(values) > 2:
            keywords = {"dtype": values.pop()}
        results.append(plain(*values, **keywords))
    return None if name.endswith("_") else results


@RULES.part
def _add_rules() -> None:
    for name in aten_names():
        if name.startswith(_PREFIX) and not name.endswith("out") and (op := aten_op(name)):
            override(RULES, op, ABOVE_TRANSFORMS, _each)
