"""The account of drawn tasks, on which resuming rests."""

from dataclasses import dataclass, field
from typing import Literal, get_args

Outcome = Literal["trained", "filtered", "stale", "failed"]


@dataclass
class Ledger:
    """Numbers each draw, and ends it exactly once."""

    drawn: int = 0
    open: list[int] = field(default_factory=list)
    """Draws that have not ended, oldest first. A resumed run issues them again."""
    ended: dict[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(Outcome), 0))

    def draw(self) -> int:
        self.open.append(self.drawn)
        self.drawn += 1
        return self.open[-1]

    def end(self, draw: int, outcome: Outcome) -> None:
        self.open.remove(draw)
        self.ended[outcome] += 1
