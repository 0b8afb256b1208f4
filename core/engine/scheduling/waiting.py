"""The sequences that wait for a seat in the batch, and whose turn it is."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator

from engine.scheduling.sequence import Sequence

# A client with more than this share of the running sequences makes way for one that has none.
_FAIR_SHARE = 1 / 8


class WaitingQueue:
    """The client with the fewest running sequences goes next; of several, the one that came first.

    No operation takes longer for a longer queue.
    """

    def __init__(self) -> None:
        self._queues: OrderedDict[Hashable, OrderedDict[Sequence, None]] = OrderedDict()
        self._seats: Counter[Hashable] = Counter()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for queue in self._queues.values() for sequence in queue)

    def add(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.client, OrderedDict())[sequence] = None
        self._length += 1

    def remove(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.client]
        del queue[sequence]
        self._length -= 1
        if not queue:
            del self._queues[sequence.client]

    def peek(self) -> Sequence:
        seated = []
        for client, queue in self._queues.items():
            if client not in self._seats:
                return next(iter(queue))
            seated.append(client)
        return next(iter(self._queues[min(seated, key=self._seats.__getitem__)]))

    def seat(self, sequence: Sequence) -> None:
        """Take it out of the queue, and count it as running."""
        self.remove(sequence)
        self._seats[sequence.client] += 1

    def unseat(self, sequence: Sequence) -> None:
        self._seats[sequence.client] -= 1
        if not self._seats[sequence.client]:
            del self._seats[sequence.client]

    def put_back(self, sequence: Sequence) -> None:
        """Undo `seat`. It goes to the front."""
        self.unseat(sequence)
        self.add(sequence)
        self._queues.move_to_end(sequence.client, last=False)
        self._queues[sequence.client].move_to_end(sequence, last=False)

    def has_seat(self, client: Hashable) -> bool:
        return client in self._seats

    def over_share(self) -> list[Hashable]:
        """The client with the most seats, if that is more than its share; else nobody."""
        share = max(1, self._seats.total() * _FAIR_SHARE)
        return [client for client, seats in self._seats.most_common(1) if seats > share]
