"""Admission control: limits on all open requests together. Used only on the event loop."""

from dataclasses import dataclass

from engine.server.errors import ApiError
from engine.server.settings import ServerSettings

SMALL_BODY_BYTES = 64 * 1024
# The bodies of open requests may hold this many times --max-body-bytes.
_MAX_FULL_BODIES = 16


@dataclass
class Load:
    choices: int = 0
    body_bytes: int = 0


class Reservation:
    """One request's share of the load. Reserving more than is left raises a 429."""

    def __init__(self, total: Load, settings: ServerSettings) -> None:
        self._total, self._own, self._settings = total, Load(), settings

    def check_choices(self, count: int) -> None:
        limit, others = self._settings.max_num_queued_reqs, self._total.choices
        # A large request must leave space for small ones. Alone, it is always admitted.
        if others and others + count + min(count - 1, limit // 8) > limit:
            raise queue_is_full(f"{limit} choices", "--max-num-queued-reqs")

    def reserve_choices(self, count: int) -> None:
        self.check_choices(count)
        self._own.choices += count
        self._total.choices += count

    def reserve_body_bytes(self, count: int) -> None:
        self._own.body_bytes += count
        self._total.body_bytes += count
        limit = _MAX_FULL_BODIES * self._settings.max_body_bytes
        if self._total.body_bytes > limit and self._own.body_bytes > SMALL_BODY_BYTES:
            raise queue_is_full(f"{limit:,} bytes of requests", "--max-body-bytes")

    def release(self) -> None:
        self._total.choices -= self._own.choices
        self._total.body_bytes -= self._own.body_bytes


def queue_is_full(limit: str, setting: str) -> ApiError:
    text = f"The queue is full: its limit is {limit}. Try again shortly, or raise {setting}."
    return ApiError(429, text, {"Retry-After": "1"})
