"""Which slot of the key store holds which token. No tensors here."""

from collections import OrderedDict
from collections.abc import Sequence

from keel.lm.model.tree import Ints

ROOT = -1


class PrefixCache:
    """A tree of tokens over at most `capacity` slots.

    A slot that no running request holds keeps its token, in case a later request begins the same way, until the
    room is needed. Those unused for longest go first, and a child before its parent.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.held = 0
        """Slots on the path of some running request."""
        self._children: dict[tuple[int, int], int] = {}
        self._edges: list[tuple[int, int]] = []
        self._holders: list[int] = []
        self._idle = OrderedDict[int, None]()

    @property
    def size(self) -> int:
        """One more than the highest slot so far."""
        return len(self._edges)

    def hold(self, parent: int, token: int) -> tuple[int, bool]:
        """The slot of `token` after `parent`, and whether its keys are still to be computed."""
        slot = self._children.get((parent, token))
        new = slot is None
        if slot is None:
            if self.size < self.capacity:
                slot = self.size
                self._edges.append((parent, token))
                self._holders.append(0)
            else:
                slot = next(iter(self._idle))
                del self._children[self._edges[slot]]
                self._edges[slot] = (parent, token)
            self._children[parent, token] = slot
        if not self._holders[slot]:
            self._idle.pop(slot, None)
            self.held += 1
        self._holders[slot] += 1
        return slot, new

    def cost(self, tokens: Sequence[int]) -> int:
        """How many more slots would be held if `tokens` were."""
        slot: int | None = ROOT
        for depth, token in enumerate(tokens):
            slot = self._children.get((slot, token))  # type: ignore[arg-type]
            if slot is None or not self._holders[slot]:
                return len(tokens) - depth
        return 0

    def release(self, path: Ints) -> None:
        for slot in path[::-1].tolist():
            self._holders[slot] -= 1
            if not self._holders[slot]:
                self._idle[slot] = None
                self.held -= 1
