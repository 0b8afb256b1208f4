"""The history of `engine chat`, and how much of it fits the context."""

from bisect import bisect_left

from engine.cli.chat_targets import ChatTarget
from engine.text.chat import Message

# Where --max-tokens does not say how long an answer may be.
_USUAL_ANSWER_TOKENS = 4096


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
        """How many must go to leave room for an answer. All, if nothing else helps."""
        if target.context is None or not self.turns:
            return 0

        def fewest_for(limit: int) -> int:
            def fits(dropped: int) -> bool:
                return target.count(self.messages(question, dropped)) <= limit

            return bisect_left(range(len(self.turns)), True, key=fits)

        limit = target.context - min(max_tokens or _USUAL_ANSWER_TOKENS, target.context // 4)
        if target.count(self.messages(question)) <= limit:
            return 0
        # What is left misses the prefix cache, so make room for several turns at once; but do not
        # give up the latest turn for that.
        generous = min(fewest_for(target.context // 2), len(self.turns) - 1)
        return max(generous, fewest_for(limit))
