"""`truncate_prompt_tokens` for a text."""

from engine.text.tokenizer import Tokenizer

MAX_BOUNDARY_TOKENS = 32
"""Where a text is cut, up to this many tokens differ from those of the whole."""
_TYPICAL_CHARACTERS_PER_TOKEN = 6


def last_tokens(
    tokenizer: Tokenizer, text: str, count: int, add_special_tokens: bool
) -> tuple[str, list[int]]:
    """The text that is left and its tokens, `count` at most. Only its end is tokenized.

    What the tokenizer adds, such as a BOS, stays and counts, unless that would leave no text.
    """
    before, after = _added_tokens(tokenizer) if add_special_tokens else ([], [])
    if len(before) + len(after) >= count:
        before = after = []
    budget = count - len(before) - len(after)
    wanted = budget + MAX_BOUNDARY_TOKENS
    characters = wanted * _TYPICAL_CHARACTERS_PER_TOKEN
    while len(token_ids := tokenizer.encode(tokenizer.tail(text, characters), False)) < wanted:
        if characters >= len(text):
            break
        tokenizer.check_length(characters)
        characters *= 2
    if len(token_ids) > budget:
        token_ids = token_ids[-budget:]
        text = tokenizer.decode(token_ids, skip_special_tokens=False)
    return str(text), before + token_ids + after


def _added_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Those before a text, and those after it."""
    plain, whole = tokenizer.encode("a", False), tokenizer.encode("a", True)
    start = whole.index(plain[0])
    return whole[:start], whole[start + len(plain) :]
