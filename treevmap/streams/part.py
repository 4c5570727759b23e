"""Runs some examples of a stream as one batch, and finds the one that made it raise."""

import contextlib
from collections.abc import Callable, Sequence

from treevmap.call import MappedFunction
from treevmap.compat.wording import is_out_of_memory, is_refusal_of_vmap
from treevmap.core.errors import OrderMatters, Problem, WriteToAlias, name_examples, names_examples
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Program
from treevmap.core.rows import Rows
from treevmap.watch.draws import DrawPolicy
from treevmap.watch.journal import undone

DeliverNumbered = Callable[[Sequence[int], ChunkOutput], None]  # with the numbers of the examples


def run_part(
    mapped: MappedFunction,
    program: Program,
    draws: DrawPolicy,
    deliver: DeliverNumbered,
    run_alone: Callable[[int], object],
) -> None:
    """After an error, `run_alone` is tried with the number of each example that has no output."""
    numbers, done = program.numbers_of(Rows(0, program.size))[0], 0

    def deliver_chunk(output: ChunkOutput) -> None:
        nonlocal done
        deliver(numbers[done : done + output.rows.count], output)
        done += output.rows.count

    try:
        draws.call_between_reads(mapped.run, program, Rows(0, program.size), deliver_chunk)
        program.function.finish(program.size)
    except (OrderMatters, WriteToAlias):
        raise
    except Exception as error:
        if mapped.options.binding.name == "map_over" and not names_examples(error):
            _blame(error, numbers[done:], run_alone)
        raise


def _blame(error: Exception, numbers: Sequence[int], run_alone: Callable[[int], object]) -> None:
    """The examples with these `numbers` are tried one by one, and their writes are undone."""
    is_of_all = isinstance(error, Problem) or is_refusal_of_vmap(error) or is_out_of_memory(error)
    guilty = (number for number in numbers if _raises(run_alone, number))
    first = None if is_of_all or len(numbers) == 1 else next(guilty, None)
    name_examples(error, numbers if first is None else [first])


def _raises(run_alone: Callable[[int], object], number: int) -> bool:
    with contextlib.suppress(Exception), undone():
        run_alone(number)
        return False
    return True
