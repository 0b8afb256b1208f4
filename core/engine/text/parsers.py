"""The values of --tool-call-parser and --reasoning-parser, and what `auto` means for a model."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.text.tokenizer import Tokenizer

TOOL_CALL_PARSERS = ("auto", "hermes", "llama3_json")
REASONING_PARSERS = ("auto", "deepseek_r1", "qwen3")


def choose_parsers(
    tokenizer: "Tokenizer | None", tool_call_parser: str | None, reasoning_parser: str | None
) -> tuple[str | None, str | None]:
    return tool_call_parser, reasoning_parser
