"""The history of `engine chat`, and how much of it fits the context."""

from bisect import bisect_left

from engine.cli.chat_targets import ChatTarget
from engine.text.chat import Message

# Where --max-tokens does not say how long an answer may be.
_DEFAULT_ANSWER_TOKENS = 4096


class Conversation:
    def __init__(self, system_prompt: str | None) -> None:
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self.turns: list[tuple[str, str]] = []

    def messages(self, question: str, dropped: int = 0) -> list[Message]:
        """With a new question, and without that many of the oldest turns."""
        messages: list[Message] = [*self._system]
        for asked, answer in self.turns[dropped:]:
            messages.append({"role": "user", "content": asked})
            messages.append({"role": "assistant", "content": answer})
        return [*messages, {"role": "user", "content": question}]

    def turns_to_drop(self, question: str, target: ChatTarget, max_tokens: int | None) -> int:
        """How many of the oldest turns to drop so that an answer fits. All, if it never does."""
        if target.context is None or not self.turns:
            return 0

        def fewest_to_fit(limit: int) -> int:
            def fits(dropped: int) -> bool:
                return target.count(self.messages(question, dropped)) <= limit

            return bisect_left(range(len(self.turns)), True, key=fits)

        limit = target.context - min(max_tokens or _DEFAULT_ANSWER_TOKENS, target.context // 4)
        if target.count(self.messages(question)) <= limit:
            return 0
        # Dropping a turn invalidates the prefix cache, so free half of the context at once, but
        # never drop the latest turn just for that.
        for_half = min(fewest_to_fit(target.context // 2), len(self.turns) - 1)
        return max(for_half, fewest_to_fit(limit))
