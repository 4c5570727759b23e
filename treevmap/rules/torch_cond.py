"""Fixes the rule for `torch.cond`, which treats an outer map's tensors as the innermost map's."""

from typing import Any

from torch import Tensor

from treevmap.compat.replaceable import RULES_OF_TORCH_COND
from treevmap.compat.transforms import VMAP, is_batchedtensor
from treevmap.core.frame import is_in_call
from treevmap.core.installs import RULES
from treevmap.core.level import Level


@RULES.part
def _mend_rule() -> None:
    def mended(table: dict[Any, Any]) -> dict[Any, Any]:
        def rule(interpreter: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
            level = Level(interpreter.batch_size(), number=interpreter.level())

            def with_rows(value: Any) -> Any:
                is_mapped = is_in_call() and isinstance(value, Tensor) and is_batchedtensor(value)
                return level.wrap(level.rows(value)) if is_mapped else value

            operands = tuple(map(with_rows, operands))
            return table[VMAP](interpreter, with_rows(pred), true_fn, false_fn, operands)

        return table | {VMAP: rule}

    RULES.replace(RULES_OF_TORCH_COND, mended)
