"""The progress bar."""

import contextlib
from collections.abc import Callable, Iterator

from treevmap.core.output import ChunkOutput
from treevmap.core.rows import Rows

Deliver = Callable[[ChunkOutput], None]


def counting_rows(
    label: bool | str, rows: Rows, deliver: Deliver
) -> contextlib.AbstractContextManager[Deliver]:
    return contextlib.nullcontext(deliver) if label is False else _counted(label, rows, deliver)


@contextlib.contextmanager
def progress_bar(label: bool | str, total: int | None) -> Iterator[Callable[[int], object]]:
    """Show a bar that counts examples. Yields a function that advances it by a count."""
    if label is False:
        yield lambda count: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, desc=label if isinstance(label, str) else None, unit="example") as bar:
        yield bar.update


@contextlib.contextmanager
def _counted(label: bool | str, rows: Rows, deliver: Deliver) -> Iterator[Deliver]:
    def deliver_and_count(output: ChunkOutput) -> None:
        deliver(output)
        count(output.rows.count)

    with progress_bar(label, rows.count) as count:
        yield deliver_and_count
