"""Several replicas behind the interface of one step loop. It routes by cached prefix and load."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

from engine._errors import EngineDeadError, RequestError
from engine.contract import EngineError
from engine.runtime.prefix_index import Prefixes, PrefixIndex, prefixes_of
from engine.runtime.request import Listener, Request, Update

# Load is counted in prompt tokens. A sequence counts as 128, plus 1/16 of its context.
_SEQUENCE_TOKENS, _CONTEXT_DIVISOR = 128, 16
# A token that is computed again delays its own request and the others, and is stored twice.
_HIT_WEIGHT = 4


class Loop(Protocol):
    """What runs requests: a `StepLoop`, or a `Router` over several."""

    step_timeout: float | None

    @property
    def death(self) -> EngineDeadError | None: ...

    def submit(self, requests: Iterable[Request], listener: Listener) -> None: ...

    def abort(self, requests: Iterable[Request]) -> None: ...

    def close(self) -> None: ...


def checked_replica(rank: int | str | None, count: int) -> int | None:
    """A client's choice among `count` replicas, as a value for `Request.pinned_replica`."""
    if rank is None:
        return None
    if str(rank) not in map(str, range(count)):
        raise RequestError(
            f"There is no data parallel rank {rank!s:.40}. "
            f"Ask for one from 0 to {count - 1}, or for none."
        )
    return int(rank)


@dataclass
class _Replica:
    number: int
    loop: Loop
    index: PrefixIndex
    sequences: int = 0
    load: int = 0
    last_used: int = 0


@dataclass
class _Routed:
    """What an open request adds to its replica."""

    replica: _Replica
    prefixes: Prefixes
    sequences: int
    sequence_load: int
    prefill_load: int


@dataclass(frozen=True)
class _ObservedListener:
    """Two for the same listener are equal, so that a step loop takes them for one client."""

    observe: Listener
    listener: Listener

    def __call__(self, request: Request, update: Update) -> None:
        self.observe(request, update)
        self.listener(request, update)


class Router:
    """It counts what it has sent, and so sees a request that no scheduler has taken in yet.

    A listener is called from the threads of all replicas that serve its requests.
    """

    def __init__(
        self, loops: Sequence[Loop], *, block_size: int, cache_tokens: int, max_num_seqs: int
    ) -> None:
        """`cache_tokens` is the size of each one's prefix cache, or 0 if they have none."""
        self._replicas = [_Replica(*item, PrefixIndex(cache_tokens)) for item in enumerate(loops)]
        self._block_size, self._prefix_caching = block_size, cache_tokens > 0
        self._max_num_seqs = max_num_seqs
        self._routed: dict[Request, _Routed] = {}
        self._clock = 0
        self._lock = threading.Lock()

    @property
    def death(self) -> EngineDeadError | None:
        """Only once no replica is left."""
        deaths = [replica.loop.death for replica in self._replicas]
        return deaths[0] if all(deaths) else None

    @property
    def step_timeout(self) -> float | None:
        return self._replicas[0].loop.step_timeout

    @step_timeout.setter
    def step_timeout(self, seconds: float | None) -> None:
        for replica in self._replicas:
            replica.loop.step_timeout = seconds

    def submit(self, requests: Iterable[Request], listener: Listener) -> None:
        batch = list(requests)
        try:
            self._send(batch, _ObservedListener(self._observe, listener))
        except BaseException:
            self.abort(batch)
            raise

    def abort(self, requests: Iterable[Request]) -> None:
        batch = list(requests)
        self._forget(batch)
        for replica, own in self._by_replica(batch):
            replica.loop.abort(own)

    def close(self) -> None:
        # The first one last, since it holds what the others share.
        with ExitStack() as closing:
            for replica in self._replicas:
                closing.callback(replica.loop.close)

    def _send(self, requests: list[Request], listener: _ObservedListener) -> None:
        for request in requests:
            prefixes = self._prefixes(request, [])
            with self._lock:
                self._route(request, prefixes)
        for replica, own in self._by_replica(requests):
            try:
                replica.loop.submit(own, listener)
            except EngineDeadError:  # Since it was chosen, so they have not begun.
                self._forget(own)
                self._send(own, listener)

    def _route(self, request: Request, prefixes: Prefixes) -> None:
        candidates = self._candidates(request.pinned_replica)
        fewest = min(replica.sequences for replica in candidates)
        hits = {replica.number: replica.index.lookup(prefixes) for replica in candidates}

        def cost(replica: _Replica) -> tuple[bool, float, int]:
            # A prefix that crowds one replica, such as a system prompt, is worth a second copy.
            saved = sum(n / (1 + users / (1 + fewest)) for n, users in hits[replica.number])
            is_full = replica.sequences >= self._max_num_seqs > fewest
            return is_full, replica.load - _HIT_WEIGHT * saved, replica.last_used

        replica = min(candidates, key=cost)
        length = len(request.output.prompt_token_ids)
        self._routed[request] = routed = _Routed(
            replica,
            prefixes,
            sequences=len(request.choices),
            sequence_load=_SEQUENCE_TOKENS + length // _CONTEXT_DIVISOR,
            prefill_load=length - sum(tokens for tokens, _ in hits[replica.number]),
        )
        request.replica = replica.number
        replica.index.acquire(prefixes)
        replica.sequences += routed.sequences
        replica.load += routed.sequences * routed.sequence_load + routed.prefill_load
        replica.last_used = self._clock = self._clock + 1

    def _candidates(self, pinned: int | None) -> list[_Replica]:
        if pinned is None:
            if alive := [replica for replica in self._replicas if not replica.loop.death]:
                return alive
            raise EngineDeadError(str(self.death))
        if death := self._replicas[pinned].loop.death:
            raise EngineDeadError(f"Data parallel rank {pinned} is gone. Ask for another. {death}")
        return [self._replicas[pinned]]

    def _observe(self, request: Request, update: Update) -> None:
        if isinstance(update, EngineError):
            self._forget([request])
        elif update.finish_reason:
            # The next turn of a chat has the first answer too. Its last token was never computed.
            output = request.output.outputs[0].token_ids
            prefixes = [] if update.index else self._prefixes(request, output[:-1])
            with self._lock:
                self._replicas[request.replica].index.add(prefixes)
                self._unload(request, 1)
        elif (routed := self._routed.get(request)) and routed.prefill_load:
            with self._lock:
                self._unload(request, 0)

    def _forget(self, requests: list[Request]) -> None:
        for request in requests:
            with self._lock:
                self._unload(request, len(request.choices))

    def _unload(self, request: Request, sequences: int) -> None:
        """Takes its prompt off its replica's load, and up to this many of its sequences."""
        if (routed := self._routed.get(request)) is None:
            return
        replica, sequences = routed.replica, min(sequences, routed.sequences)
        replica.sequences -= sequences
        replica.load -= sequences * routed.sequence_load + routed.prefill_load
        routed.sequences, routed.prefill_load = routed.sequences - sequences, 0
        if not routed.sequences:
            replica.index.release(self._routed.pop(request).prefixes)

    def _prefixes(self, request: Request, output: list[int]) -> Prefixes:
        if not self._prefix_caching:
            return []
        prompt = request.choices[0].sequence.prompt
        salt = prompt.block_hash(-1, self._block_size)
        tokens = prompt.tokens + output
        for position, digest in prompt.image_starts.items():
            tokens[position] = hash(digest)
        return prefixes_of(tokens, salt, self._block_size)

    def _by_replica(self, requests: list[Request]) -> list[tuple[_Replica, list[Request]]]:
        shares: dict[int, list[Request]] = {}
        for request in requests:
            shares.setdefault(request.replica, []).append(request)
        return [(self._replicas[number], own) for number, own in shares.items()]
