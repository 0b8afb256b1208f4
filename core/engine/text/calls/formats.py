"""How models write tool calls. The parsers and the grammars both follow this data.

Where a tag has a line break, a model may write any whitespace or none.

transformers' response templates describe the same, but its parser gives a call's name and JSON only
once the call has closed, so arguments could not be streamed. Nor could a grammar be made of them.
"""

# ruff: noqa: RUF001
# DeepSeek's tags have full-width bars.
import re
from dataclasses import dataclass, replace

from engine.text.scanner import lines_of


@dataclass(frozen=True, kw_only=True)
class JsonCalls:
    """A call is a JSON object with a name and arguments."""

    opener: str
    """The tag before a call, or before their list."""
    closer: str = ""
    untagged: bool = False
    """Whether the opener may be left out."""
    listed: bool = False
    """Whether the calls stand in a JSON list."""
    joiners: tuple[str, ...] = ()
    """What may stand between calls that are not listed, besides whitespace."""
    arguments_key: str = "arguments"

    @property
    def separators(self) -> tuple[str, ...]:
        """What may follow a call."""
        of_list = (",", "]") if self.listed else ()
        return tuple(filter(None, (self.closer, *self.joiners, *of_list)))

    @property
    def tags(self) -> tuple[str, ...]:
        return self.opener, self.closer

    @property
    def trigger(self) -> str:
        """What marks a call in the middle of other text."""
        return self.opener

    def find(self, text: str) -> int:
        """Where the first call with a tag begins, or else the text's length."""
        found = re.search(re.escape(self.opener) + r"\s*(\[\s*)?\{", text)
        return found.start() if found else len(text)


@dataclass(frozen=True, kw_only=True)
class Elements:
    """XML-style arguments. A string stands as it is, and any other value as JSON."""

    before_key: str
    after_key: str
    after_value: str
    padding: str = ""
    """It stands on both sides of a value."""
    after_json_key: str = ""
    """Takes the place of `after_key` if the value is no string. Else only the schema tells."""


@dataclass(frozen=True, kw_only=True)
class Literals:
    """Arguments as literals of a programming language, with unquoted keys."""

    brackets: str
    after_key: str
    comma: str
    quote: str = ""
    """It stands around a string that has no escapes. Without it, strings are Python's."""
    sorted_keys: bool = False


@dataclass(frozen=True, kw_only=True)
class NamedCalls:
    """A call is a name and then arguments, among tags. The fields are in the order of the text."""

    opener: str
    before_name: str = ""
    """If there is one, it begins a call even where the model has left out the opener."""
    numbered: bool = False
    """Whether the name is written `functions.NAME:N`, which also serves as the call's id."""
    before_id: str = ""
    """The model may write this and an id."""
    after_name: str = ""
    arguments: Elements | Literals | None = None
    """None for a JSON object."""
    after_call: str = ""
    joiner: str | None = ""
    """None if an answer has one call at most."""
    closer: str = ""
    tags_per_call: bool = False
    """Whether each call has an opener and a closer of its own."""
    mixed: bool = True
    """Whether calls may follow content."""

    @property
    def tags(self) -> tuple[str, ...]:
        values = [*vars(self).values(), *(vars(self.arguments).values() if self.arguments else ())]
        return tuple(value for value in values if isinstance(value, str))

    @property
    def trigger(self) -> str:
        """What marks a call in the middle of other text, if anything does."""
        return self.opener.strip() if self.mixed else ""

    def find(self, text: str) -> int:
        """Where the first call with a tag begins, or else the text's length."""
        before = r"\s*".join(map(re.escape, lines_of(self.opener, self.before_name)))
        found = re.search(before + r"\s*[\w.:/-]+\s*[^\w\s.:/-]", text) if self.mixed else None
        return found.start() if found else len(text)


CallFormat = JsonCalls | NamedCalls

_HERMES = JsonCalls(opener="<tool_call>", closer="</tool_call>")
_LLAMA = JsonCalls(
    opener="<|python_tag|>", untagged=True, joiners=(";", ","), arguments_key="parameters"
)
_QWEN_ARGUMENTS = Elements(
    before_key="<parameter=", after_key=">", after_value="</parameter>\n", padding="\n"
)
_QWEN = NamedCalls(
    opener="<tool_call>\n",
    before_name="<function=",
    after_name=">\n",
    arguments=_QWEN_ARGUMENTS,
    after_call="</function>\n",
    joiner="\n",
    closer="</tool_call>",
    tags_per_call=True,
)
_UNPADDED = replace(_QWEN, arguments=replace(_QWEN_ARGUMENTS, padding=""))
_GLM = NamedCalls(
    opener="<tool_call>",
    after_name="\n",
    arguments=Elements(
        before_key="<arg_key>", after_key="</arg_key>\n<arg_value>", after_value="</arg_value>\n"
    ),
    joiner="\n",
    closer="</tool_call>",
    tags_per_call=True,
)
_DEEPSEEK_V31 = NamedCalls(
    opener="<｜tool▁calls▁begin｜>",
    before_name="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    after_call="<｜tool▁call▁end｜>",
    closer="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V32 = NamedCalls(
    opener="<｜DSML｜function_calls>\n",
    before_name='<｜DSML｜invoke name="',
    after_name='">\n',
    arguments=Elements(
        before_key='<｜DSML｜parameter name="',
        after_key='" string="true">',
        after_json_key='" string="false">',
        after_value="</｜DSML｜parameter>\n",
    ),
    after_call="</｜DSML｜invoke>\n",
    closer="</｜DSML｜function_calls>",
)
_PYTHONIC = NamedCalls(
    opener="[",
    arguments=Literals(brackets="()", after_key="=", comma=", "),
    joiner=", ",
    closer="]",
    mixed=False,
)
HARMONY = NamedCalls(
    # `harmony.py` rewrites the other spellings of a call's header into this one.
    opener="<|channel|>commentary to=functions.",
    after_name=" <|constrain|>json<|message|>",
    joiner=None,
    tags_per_call=True,
)

# By vLLM's names. `auto` takes the first that reads the template's calls, so the strict come first.
FORMATS: dict[str, CallFormat] = {
    "hermes": _HERMES,
    "granite4": _HERMES,
    "qwen3_json": _HERMES,
    "seed_oss": replace(_UNPADDED, opener="<seed:tool_call>\n", closer="</seed:tool_call>"),
    "qwen3_coder": _QWEN,
    "qwen3_xml": _QWEN,
    "step3p5": _QWEN,
    "mimo": _UNPADDED,
    "glm45": _GLM,
    "glm47": _GLM,
    "minimax_m2": NamedCalls(
        opener="<minimax:tool_call>\n",
        before_name='<invoke name="',
        after_name='">\n',
        arguments=Elements(
            before_key='<parameter name="', after_key='">', after_value="</parameter>\n"
        ),
        after_call="</invoke>\n",
        closer="</minimax:tool_call>",
    ),
    "kimi_k2": NamedCalls(
        opener="<|tool_calls_section_begin|>",
        before_name="<|tool_call_begin|>",
        numbered=True,
        after_name="<|tool_call_argument_begin|>",
        after_call="<|tool_call_end|>",
        closer="<|tool_calls_section_end|>",
    ),
    "gemma4": NamedCalls(
        opener="<|tool_call>call:",
        arguments=Literals(
            brackets="{}", after_key=":", comma=",", quote='<|"|>', sorted_keys=True
        ),
        closer="<tool_call|>",
        tags_per_call=True,
    ),
    "mistral": JsonCalls(opener="[TOOL_CALLS]", listed=True),
    "mistral_v11": NamedCalls(
        opener="[TOOL_CALLS]", before_id="[CALL_ID]", after_name="[ARGS]", tags_per_call=True
    ),
    "deepseek_v3": replace(
        _DEEPSEEK_V31,
        before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after_name="\n```json\n",
        after_call="\n```<｜tool▁call▁end｜>",
        joiner="\n",
    ),
    "deepseek_v31": _DEEPSEEK_V31,
    "deepseek_v32": _DEEPSEEK_V32,
    "deepseek_v4": replace(
        _DEEPSEEK_V32, opener="<｜DSML｜tool_calls>\n", closer="</｜DSML｜tool_calls>"
    ),
    "openai": HARMONY,
    "lfm2": replace(
        _PYTHONIC, opener="<|tool_call_start|>[", closer="]<|tool_call_end|>", mixed=True
    ),
    "olmo3": replace(
        _PYTHONIC, opener="<function_calls>", joiner="\n", closer="</function_calls>", mixed=True
    ),
    "nemotron_json": JsonCalls(opener="<TOOLCALL>", closer="</TOOLCALL>", listed=True),
    "phi4_mini_json": JsonCalls(opener="functools", listed=True),
    "pythonic": _PYTHONIC,
    "llama4_pythonic": _PYTHONIC,
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "granite": JsonCalls(opener="<|tool_call|>", listed=True, untagged=True),
}
JSON_LIST = JsonCalls(opener="", listed=True, untagged=True)
"""What forced calls look like where the model's own format is not known, or cannot express them."""
