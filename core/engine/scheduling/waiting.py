"""The waiting queue, ordered by priority and then by each client's fair share."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator

from engine.scheduling.sequence import Sequence

# A client with more than this share of the running sequences makes way for one that has none.
_FAIR_SHARE = 1 / 8


class WaitingQueue:
    """The lowest priority value goes next. Within it, the client with the fewest running sequences
    does; of several, the one that came first.

    No operation iterates over sequences that have never reached the front.
    """

    def __init__(self) -> None:
        self._levels: dict[int, OrderedDict[Hashable, OrderedDict[Sequence, None]]] = {}
        self._priorities: list[int] = []
        self._running: Counter[Hashable] = Counter()
        self._suspended: dict[Sequence, None] = {}
        self._returned: OrderedDict[Sequence, None] = OrderedDict()
        """Those that were put back or resumed, in the order in which they lead the queue."""
        self.ready = 0
        """How many are not suspended. `peek` needs one."""

    def __len__(self) -> int:
        return self.ready + len(self._suspended)

    def __iter__(self) -> Iterator[Sequence]:
        yield from self._suspended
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
        if sequence in self._suspended:
            del self._suspended[sequence]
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
        queues, busy = self._levels[self._priorities[0]], []
        for client, queue in queues.items():
            if client not in self._running:
                return next(iter(queue))
            busy.append(client)
        return next(iter(queues[min(busy, key=self._running.__getitem__)]))

    def take(self, sequence: Sequence) -> None:
        """Take it out of the queue, and count it as running."""
        self.remove(sequence)
        self._running[sequence.client] += 1

    def count_stopped(self, sequence: Sequence) -> None:
        self._running[sequence.client] -= 1
        if not self._running[sequence.client]:
            del self._running[sequence.client]

    def put_back(self, sequence: Sequence) -> None:
        """Undo `take`. It goes to the front of those with its priority."""
        self.count_stopped(sequence)
        self.add(sequence)
        self._returned[sequence] = None
        self._returned.move_to_end(sequence, last=False)
        self._move_first(sequence)

    def suspend(self, sequence: Sequence) -> None:
        """It still counts as waiting, but `peek` passes over it."""
        self.remove(sequence)
        self._suspended[sequence], sequence.is_suspended = None, True

    def resume(self, sequences: list[Sequence]) -> None:
        """They go to the front, but behind those that came back before them."""
        for sequence in sequences:
            del self._suspended[sequence]
            self._returned[sequence], sequence.is_suspended = None, False
            self.add(sequence)
        for sequence in reversed(self._returned):
            self._move_first(sequence)

    def has_running(self, client: Hashable) -> bool:
        return client in self._running

    def over_share(self) -> list[Hashable]:
        """The client with the most running sequences, if that is over its share; else nobody."""
        share = max(1, self._running.total() * _FAIR_SHARE)
        return [client for client, count in self._running.most_common(1) if count > share]

    def _move_first(self, sequence: Sequence) -> None:
        queues = self._levels[sequence.priority]
        queues.move_to_end(sequence.client, last=False)
        queues[sequence.client].move_to_end(sequence, last=False)
