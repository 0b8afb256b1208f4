"""What the router knows of a replica's prefix cache: the prefixes that it has sent there.

It only steers requests. The cache itself decides what is reused, so a weak hash is enough.
"""

from collections import Counter, OrderedDict

Prefixes = list[tuple[int, int]]
"""For ever longer prefixes: a hash of the whole, and the tokens that it adds to the one before."""

# A prefix adds a block, or 1/128 of its length if that is more, so 128k tokens have some 700.
_GROWTH = 128


def prefixes_of(tokens: list[int], salt: bytes, block_size: int) -> Prefixes:
    prefixes, key, start = [], hash(salt), 0
    while (end := start + block_size * max(1, start // block_size // _GROWTH)) <= len(tokens):
        key = hash((key, *tokens[start:end]))
        prefixes.append((key, end - start))
        start = end
    return prefixes


class PrefixIndex:
    """Forgets the least recently used, once it has more tokens than the cache."""

    def __init__(self, cache_tokens: int) -> None:
        self._free = cache_tokens
        self._tokens: OrderedDict[int, int] = OrderedDict()
        self._users: Counter[int] = Counter()

    def lookup(self, prefixes: Prefixes) -> list[tuple[int, int]]:
        """For each that is known: the tokens that it adds, and how many open requests have it."""
        found = []
        for key, tokens in prefixes:
            if key not in self._tokens:
                break
            found.append((tokens, self._users.get(key, 0)))
        return found

    def add(self, prefixes: Prefixes) -> None:
        # From the end, since a prefix is of no use once its beginning is evicted.
        for key, tokens in reversed(prefixes):
            self._free += self._tokens.pop(key, 0) - tokens
            self._tokens[key] = tokens
        while self._free < 0:
            self._free += self._tokens.popitem(last=False)[1]

    def acquire(self, prefixes: Prefixes) -> None:
        self.add(prefixes)
        self._users.update(key for key, _ in prefixes)

    def release(self, prefixes: Prefixes) -> None:
        for key, _ in prefixes:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
