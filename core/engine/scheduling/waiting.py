"""The sequences that wait for a seat in the batch, and whose turn it is."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator

from engine.scheduling.sequence import Sequence

# A client with more than this share of the running sequences makes way for one that has none.
_FAIR_SHARE = 1 / 8


class WaitingQueue:
    """The lowest priority value goes next. Within it, the client with the fewest running sequences
    does; of several, the one that came first.

    No operation walks those that have never had their turn.
    """

    def __init__(self) -> None:
        self._levels: dict[int, OrderedDict[Hashable, OrderedDict[Sequence, None]]] = {}
        self._priorities: list[int] = []
        self._seats: Counter[Hashable] = Counter()
        self._parked: dict[Sequence, None] = {}
        self._returned: OrderedDict[Sequence, None] = OrderedDict()
        """Those whose turn had come before, in the order in which they lead the queue."""
        self.ready = 0
        """How many are not parked. `peek` needs one."""

    def __len__(self) -> int:
        return self.ready + len(self._parked)

    def __iter__(self) -> Iterator[Sequence]:
        yield from self._parked
        for priority in self._priorities:
            for queue in self._levels[priority].values():
                yield from queue

    def add(self, sequence: Sequence) -> None:
        if sequence.priority not in self._levels:
            self._levels[sequence.priority] = OrderedDict()
            insort(self._priorities, sequence.priority)
        self._levels[sequence.priority].setdefault(sequence.client, OrderedDict())[sequence] = None
        self.ready += 1

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._parked:
            del self._parked[sequence]
            return
        self._returned.pop(sequence, None)
        queues = self._levels[sequence.priority]
        del queues[sequence.client][sequence]
        self.ready -= 1
        if not queues[sequence.client]:
            del queues[sequence.client]
        if not queues:
            del self._levels[sequence.priority]
            del self._priorities[bisect_left(self._priorities, sequence.priority)]

    def peek(self) -> Sequence:
        queues, seated = self._levels[self._priorities[0]], []
        for client, queue in queues.items():
            if client not in self._seats:
                return next(iter(queue))
            seated.append(client)
        return next(iter(queues[min(seated, key=self._seats.__getitem__)]))

    def seat(self, sequence: Sequence) -> None:
        """Take it out of the queue, and count it as running."""
        self.remove(sequence)
        self._seats[sequence.client] += 1

    def unseat(self, sequence: Sequence) -> None:
        self._seats[sequence.client] -= 1
        if not self._seats[sequence.client]:
            del self._seats[sequence.client]

    def put_back(self, sequence: Sequence) -> None:
        """Undo `seat`. It goes to the front of those with its priority."""
        self.unseat(sequence)
        self.add(sequence)
        self._returned[sequence] = None
        self._returned.move_to_end(sequence, last=False)
        self._move_first(sequence)

    def park(self, sequence: Sequence) -> None:
        """It still counts as waiting, and has no turn."""
        self.remove(sequence)
        self._parked[sequence], sequence.is_parked = None, True

    def unpark(self, sequences: list[Sequence]) -> None:
        """They go to the front, but behind those that came back before them."""
        for sequence in sequences:
            del self._parked[sequence]
            self._returned[sequence], sequence.is_parked = None, False
            self.add(sequence)
        for sequence in reversed(self._returned):
            self._move_first(sequence)

    def has_seat(self, client: Hashable) -> bool:
        return client in self._seats

    def over_share(self) -> list[Hashable]:
        """The client with the most seats, if that is more than its share; else nobody."""
        share = max(1, self._seats.total() * _FAIR_SHARE)
        return [client for client, seats in self._seats.most_common(1) if seats > share]

    def _move_first(self, sequence: Sequence) -> None:
        queues = self._levels[sequence.priority]
        queues.move_to_end(sequence.client, last=False)
        queues[sequence.client].move_to_end(sequence, last=False)
