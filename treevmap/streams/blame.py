"""Finds the example that made a group raise."""

import contextlib
from collections.abc import Callable, Sequence

from treevmap.compat.wording import is_out_of_memory, is_refusal_of_vmap
from treevmap.core.errors import Problem, name_examples, names_examples
from treevmap.watch.journal import undone


def blame(error: Exception, numbers: Sequence[int], run_alone: Callable[[int], object]) -> None:
    """The examples with these `numbers` are tried one by one, and their writes are undone."""
    if names_examples(error):
        return
    is_of_all = isinstance(error, Problem) or is_refusal_of_vmap(error) or is_out_of_memory(error)
    guilty = (number for number in numbers if _raises(run_alone, number))
    first = None if is_of_all or len(numbers) == 1 else next(guilty, None)
    name_examples(error, numbers if first is None else [first])


def _raises(run_alone: Callable[[int], object], number: int) -> bool:
    with contextlib.suppress(Exception), undone():
        run_alone(number)
        return False
    return True
