"""The workloads. All are greedy and ignore the end of sequence."""

import random
from dataclasses import dataclass, replace
from typing import Any

_LETTER = """Dear {name},

Thank you for your letter of the {day}th, which reached us only yesterday because the ferry \
was held in port by fog. We are all well. The harvest came in a week earlier than last year, \
and the barn is so full that we have had to store the last of the barley in the old \
schoolhouse. Your uncle says that he has never seen such a summer, although he says that \
nearly every year.

You asked about the bridge. The council met on Monday and agreed to replace the two middle \
arches before the winter floods. The work will take about six weeks, and during that time \
carts will have to go round by the mill, which adds an hour to the journey. The baker is very \
unhappy about it, and has already raised the price of a loaf.

The new teacher arrived in September with four boxes of books and a telescope. On clear nights \
she sets it up behind the church, and half the village comes to look at the moons of Jupiter. \
Even your grandmother went, and declared afterwards that they were smaller than she had been \
led to expect.

We hope that you will be able to come home for the new year. Your room is just as you left it, \
except that the cat now regards the bed as her own. Write and tell us which boat you will \
take, and someone will meet you at the pier with the wagon.

With love from all of us,
Your mother"""
_NAMES = ["Anna", "Peter", "Maria", "Thomas", "Clara", "Henry", "Alice", "Martin"]


@dataclass(frozen=True)
class Workload:
    requests: int
    own_tokens: int
    output_tokens: int
    shared_tokens: int = 0
    cached_tokens: int = 0
    """A start that is the same in every turn, so that each engine has it in its cache."""
    is_edit: bool = False
    """Real text, to be repeated with a small change. It alone runs with speculation."""

    @property
    def counted_tokens(self) -> int:
        """The output's; or the prompt's, where the output is one token."""
        return self.requests * (self.own_tokens if self.output_tokens == 1 else self.output_tokens)

    def prompts(self, seed: int, tokenizer: Any) -> list[list[int]]:
        """Give each turn its own seed, so that no cache carries over."""
        if self.is_edit:
            old, new = _NAMES[seed % len(_NAMES)], _NAMES[(seed + 1) % len(_NAMES)]
            letter = _LETTER.format(name=old, day=12 + seed)
            task = (
                f"The same letter again, word for word, but to {new}:\n\nDear {new},\n\nThank you"
            )
            return [tokenizer.encode(f"Letter {seed}:\n\n{letter}\n\n{task}")]
        rng = random.Random(f"{self}/{seed}")
        ordinary = range(1000, len(tokenizer) - 1000)  # Special tokens sit at either end.
        shared = random.Random(0).choices(ordinary, k=self.cached_tokens)
        shared += rng.choices(ordinary, k=self.shared_tokens)
        return [shared + rng.choices(ordinary, k=self.own_tokens) for _ in range(self.requests)]


WORKLOADS = {
    "single": Workload(requests=1, own_tokens=128, output_tokens=128),
    "batch": Workload(requests=16, own_tokens=128, output_tokens=64),
    "prompt": Workload(requests=1, own_tokens=512, output_tokens=1),
    "shared prefix": Workload(requests=16, own_tokens=32, output_tokens=64, shared_tokens=1024),
    "edit": Workload(requests=1, own_tokens=300, output_tokens=256, is_edit=True),
    "long context": Workload(requests=1, own_tokens=1, output_tokens=64, cached_tokens=8000),
}
# For a model of a billion weights or more.
SHORT_WORKLOADS = {
    "single": replace(WORKLOADS["single"], output_tokens=48),
    "batch": Workload(requests=8, own_tokens=64, output_tokens=24),
    "prompt": WORKLOADS["prompt"],
}
