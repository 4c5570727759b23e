"""Why a vectorized run went on with its first example alone."""

from dataclasses import dataclass
from typing import Final

from torch import Tensor

from treevmap.core.events import Cause

KERNEL = "Wrap that code in treevmap.kernel(...) to loop over it alone."
FLOW = "An if or a while stays vectorized as treevmap.cond or treevmap.while_loop."


@dataclass(slots=True, eq=False)
class Stop(Cause):
    labels: Final[Tensor | None] = None  # one for each row: those with equal ones can run together
    redo: Final[tuple[int, ...]] = ()  # the numbers of the torch calls that must take a safer way
    may_pass: Final[bool] = False  # whether later rows may get past it, as after a lazy set-up
    is_ragged: Final[bool] = False  # it read an entry that differs in shape, or a string
    needs_streams: Final[bool] = False  # with which another run would see the same draws

    def has_plan(self) -> bool:
        """Whether it says how the same rows could still run vectorized."""
        return self.labels is not None or bool(self.redo) or self.needs_streams


class Stopped(Exception):
    """Leaves the handling of one torch call, which is then made again for one example."""
