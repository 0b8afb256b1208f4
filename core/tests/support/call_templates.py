"""Stand-ins, written for these tests, for each family's chat template. None is a publisher's.

Each writes calls and reasoning as its family does, and has those of its quirks that matter.
"""

# ruff: noqa: RUF001
from dataclasses import dataclass

from support.models import byte_tokenizer
from support.scripted import Scripted

_FRAME = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]"
    "{% if m.role == 'assistant' %}TURN</s>{% else %}{{ m.tool_call_id }}{{ m.content }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_OBJECT = '{"name": "' + _NAME + '", "arguments": ' + _JSON + "}"
_BARE = "{{ v if v is string else v | tojson }}"
_TEXT = "{{ m.content }}"


@dataclass(frozen=True)
class Family:
    parser: str
    turn: str
    tokens: str = ""
    """Its added tokens."""
    reasoning: str | None = None
    one_call: bool = False
    macros: str = ""

    @property
    def template(self):
        # Jinja would drop a line break that follows a block.
        return self.macros + _FRAME.replace("TURN", self.turn.replace("\n", "{{ '\\n' }}"))

    def model(self, folder, special=True):
        pretrained = byte_tokenizer()
        pretrained.add_tokens(self.tokens.split(), special_tokens=special)
        model = Scripted(pretrained, folder)
        model.tokenizer.pretrained.chat_template = self.template
        return model


def _calls(opener, call, joiner="", closer=""):
    each = "{% for c in m.tool_calls %}" + call + "{% if not loop.last %}" + joiner + "{% endif %}"
    return "{% if m.tool_calls %}" + opener + each + "{% endfor %}" + closer + "{% endif %}"


def _pairs(pair, comma=""):
    comma = "{% if not loop.last %}" + comma + "{% endif %}"
    return "{% for k, v in c.function.arguments | items %}" + pair + comma + "{% endfor %}"


def _thought(opener="<think>\n", closer="\n</think>\n\n", field="reasoning_content"):
    return "{% if m.F %}".replace("F", field) + opener + f"{{{{ m.{field} }}}}{closer}{{% endif %}}"


def _refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('Refused.') }}{% endif %}"


def _dsml(word):
    mark = '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
    pairs = _pairs(mark + _BARE + "</｜DSML｜parameter>\n")
    call = f'<｜DSML｜invoke name="{_NAME}">\n{pairs}</｜DSML｜invoke>\n'
    return _TEXT + _calls(f"\n\n<｜DSML｜{word}>\n", call, "", f"</｜DSML｜{word}>")


def _glm(gap):
    pairs = _pairs(f"<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>{_BARE}</arg_value>{gap}")
    call = f"<tool_call>{_NAME}{gap}{pairs}</tool_call>"
    return _thought("<think>", "</think>") + _TEXT + _calls(gap, call, gap)


_THINK = " <think> </think>"
_GLM = "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>" + _THINK
_DEEPSEEK = (
    "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> "
    "<｜tool▁calls▁end｜>"
)
_QWEN_CALL = (
    f"<tool_call>\n<function={_NAME}>\n"
    + _pairs("<parameter={{ k }}>\n" + _BARE + "\n</parameter>\n")
    + "</function>\n</tool_call>"
)
_MINIMAX_CALL = (
    f'<invoke name="{_NAME}">\n'
    + _pairs('<parameter name="{{ k }}">' + _BARE + "</parameter>\n")
    + "</invoke>\n"
)
_PYTHON_VALUE = "{{ v if v is none or v is boolean else v | tojson }}"
_PYTHON_CALL = _NAME + "(" + _pairs("{{ k }}=" + _PYTHON_VALUE, ", ") + ")"
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_MISTRAL_BLOCKS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}"
    "{{ b.text if b.type == 'text' else '[THINK]' + b.thinking + '[/THINK]' }}"
    "{% endfor %}{% endif %}"
)
_NINE = _refusing("c.id | length != 9")
_HARMONY_TURN = (
    _refusing("m.tool_calls and m.content and m.thinking")
    + _thought("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "thinking")
    + "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}"
    + f"<|channel|>commentary to=functions.{_NAME} <|constrain|>json<|message|>{_JSON}"
    + "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}"
)

FAMILIES = {
    "Qwen3": Family(
        "hermes",
        _thought() + _TEXT + _calls("", f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n"),
        "<tool_call> </tool_call>" + _THINK,
        "qwen3",
    ),
    "Qwen3.5": Family(
        "qwen3_coder",
        _thought() + _TEXT + _calls("", _QWEN_CALL, "\n"),
        "<tool_call> </tool_call>" + _THINK,
        "qwen3",
    ),
    "GLM-4.5": Family("glm45", _glm("\n"), _GLM, "glm45"),
    "GLM-4.7": Family("glm47", _glm(""), _GLM, "glm47"),
    "MiniMax-M2": Family(
        "minimax_m2",
        _thought()
        + _TEXT
        + _calls("<minimax:tool_call>\n", _MINIMAX_CALL, "", "</minimax:tool_call>"),
        "<minimax:tool_call> </minimax:tool_call>" + _THINK,
        "qwen3",
    ),
    "Kimi-K2": Family(
        "kimi_k2",
        _thought("<think>", "</think>")
        + _TEXT
        + _calls(
            "<|tool_calls_section_begin|>",
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
            + f"{_JSON}<|tool_call_end|>",
            closer="<|tool_calls_section_end|>",
        ),
        "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> "
        "<|tool_call_end|> <|tool_calls_section_end|>" + _THINK,
        "kimi_k2",
    ),
    "Gemma 4": Family(
        "gemma4",
        _thought("<|channel>thought\n", "\n<channel|>", "reasoning")
        + _TEXT
        + _calls("", f"<|tool_call>call:{_NAME}{{{{ value(c.function.arguments) }}}}<tool_call|>"),
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
        "gemma4",
        macros=_GEMMA_VALUE,
    ),
    "Mistral Nemo": Family(
        "mistral",
        _TEXT + _calls("[TOOL_CALLS][", _NINE + _OBJECT[:-1] + ', "id": "{{ c.id }}"}', ", ", "]"),
        "[TOOL_CALLS]",
    ),
    "Mistral Small 3.2": Family(
        "mistral",
        _TEXT + _calls("", f"{_NINE}[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_JSON}"),
        "[TOOL_CALLS] [CALL_ID] [ARGS]",
    ),
    "Ministral 3": Family(
        "mistral",
        _MISTRAL_BLOCKS + _calls("", f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}"),
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        "mistral",
    ),
    "DeepSeek-V3": Family(
        "deepseek_v3",
        _TEXT
        + _calls(
            "<｜tool▁calls▁begin｜>",
            f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{_NAME}\n```json\n"
            "{{ '' + c.function.arguments }}\n```<｜tool▁call▁end｜>",
            "\n",
            "<｜tool▁calls▁end｜>",
        ),
        _DEEPSEEK,
    ),
    "DeepSeek-V3.1": Family(
        "deepseek_v31",
        _TEXT
        + _calls(
            "<｜tool▁calls▁begin｜>",
            f"<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>",
            closer="<｜tool▁calls▁end｜>",
        ),
        _DEEPSEEK,
    ),
    "DeepSeek-V3.2": Family("deepseek_v32", _dsml("function_calls"), "｜DSML｜"),
    "DeepSeek-V4": Family("deepseek_v4", _dsml("tool_calls"), "｜DSML｜"),
    # These two do not read `tool_calls`.
    "LFM2": Family("lfm2", _TEXT, "<|tool_call_start|> <|tool_call_end|>"),
    "Granite 3": Family("granite", _TEXT, "<|tool_call|>"),
    "OLMo 3": Family(
        "olmo3",
        _TEXT + _calls("<function_calls>", _PYTHON_CALL, "\n", "</function_calls>"),
        "<function_calls> </function_calls>",
    ),
    "Pythonic": Family("pythonic", _calls("[", _PYTHON_CALL, ", ", "]")),
    "Nemotron Nano 2": Family(
        "nemotron_json", _TEXT + _calls("<TOOLCALL>[", _OBJECT, ", ", "]</TOOLCALL>")
    ),
    "Llama 3.1": Family(
        "llama3_json",
        _refusing("m.tool_calls | length > 1")
        + _calls("", _OBJECT.replace('"arguments"', '"parameters"')),
        "<|python_tag|>",
        one_call=True,
    ),
    "gpt-oss": Family(
        "openai",
        _HARMONY_TURN,
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|>",
        "openai_gptoss",
        one_call=True,
        macros="{% for t in tools or [] %}{{ '// ' + t.function.description }}{% endfor %}",
    ),
}
