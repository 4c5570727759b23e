"""Runs some examples of a stream as one batch."""

from collections.abc import Callable, Sequence

from treevmap.core.errors import OrderMatters, WriteToAlias, name_examples, names_examples
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Program
from treevmap.core.rows import Rows
from treevmap.runner import Runner
from treevmap.watch.draws import DrawPolicy

DeliverNumbered = Callable[[Sequence[int], ChunkOutput], None]  # with the numbers of the examples


def run_part(
    runner: Runner,
    program: Program,
    draws: DrawPolicy,
    deliver: DeliverNumbered,
) -> None:
    numbers, done = program.numbers_of(Rows(0, program.size))[0], 0

    def deliver_chunk(output: ChunkOutput) -> None:
        nonlocal done
        deliver(numbers[done : done + output.rows.count], output)
        done += output.rows.count

    try:
        draws.call_between_reads(runner.run, program, Rows(0, program.size), deliver_chunk)
        program.function.finish(program.size)
    except (OrderMatters, WriteToAlias):
        raise
    except Exception as error:
        if runner.options.binding.name == "map_over" and not names_examples(error):
            name_examples(error, numbers[done:])
        raise
