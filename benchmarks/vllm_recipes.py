"""Counts the published `vllm serve` commands that get past the flags of `engine serve`.

    python benchmarks/vllm_recipes.py CHECKOUT    # of github.com/vllm-project/recipes

Nothing is loaded or run, so this does not show that a command's model is supported.
"""

import argparse
import io
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stderr, suppress
from pathlib import Path

import yaml

from engine.cli import _parse, serve
from engine.contract import EngineError

Command = tuple[str, ...]

# Quotes may span lines, as those around JSON do.
_COMMAND = re.compile(r"""vllm serve ((?:'[^'`]*'|"(?:\\.|[^"`\\])*"|\\\n|[^\n`'"])+)""")
_VARIABLE = re.compile(r"\$\{\w+:-([^}]*)\}|\$\{?\w+\}?")
_SPEECH = re.compile("asr|whisper|transcribe|voxtral", re.IGNORECASE)
_END = re.compile(r"[&|;]+$|\d?>")


def commands_in(text: str) -> Iterator[Command]:
    """Up to any pipe or redirection, and without those that are cut short with dots."""
    text = re.sub(r"(?m)^[ \t]*#.*\n", "", text)
    text = re.sub(r"(?m)\\[ \t]+(#.*)?$", r"\\", text)
    for found in _COMMAND.finditer(text):
        # Most variables stand for a number, and the rest for a name or an address.
        line = _VARIABLE.sub(lambda variable: variable[1] or "1", found[1].replace("\\\n", " "))
        with suppress(ValueError):
            words = shlex.split(line, comments=True)
            ends = [index for index, word in enumerate(words) if _END.match(word)]
            words = words[: min(ends, default=None)]
            if words and not {"...", "…"} & set(words):
                yield tuple(words)


def published(checkout: Path) -> tuple[set[Command], set[Command]]:
    """The commands for text models, and the others.

    A text model is one whose recipe lists the task `text` or `multimodal`, and neither `omni` nor
    `embedding`, so those that also read images count, as does one without a recipe. Models for
    speech are known by their names.
    """
    commands: set[Command] = set()
    other_models = set()
    for path in checkout.glob("models/*/*.yaml"):
        recipe = yaml.safe_load(path.read_bytes())
        commands.update(commands_in(recipe.get("guide") or ""))
        tasks = set(recipe["meta"]["tasks"])
        if tasks & {"omni", "embedding"} or not tasks & {"text", "multimodal"}:
            other_models.add(recipe["model"]["model_id"])
    for path in checkout.glob("[!.]*/*.md"):
        commands.update(commands_in(path.read_text(encoding="utf-8")))
    others = {words for words in commands if "--omni" in words or other_models & set(words)}
    others |= {words for words in commands if _SPEECH.search(words[0])}
    return commands - others, others


def refusal(command: Command) -> str | None:
    with redirect_stderr(io.StringIO()) as printed:
        try:
            serve.settings_of(_parse(["serve", *command]))
        except EngineError as error:
            return str(error)
        except SystemExit:
            return printed.getvalue().rpartition("error: ")[2].strip()
    return None


def cause(message: str) -> str:
    """The first flag that it names, with the value if that is what is wrong."""
    if found := re.match(r"argument (--[\w-]+).*: invalid choice: '(.*?)'", message):
        return f"{found[1]} {found[2]}"
    return found[0] if (found := re.search(r"--[\w-]+", message)) else message[:60]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--verbose", action="store_true", help="print each refused command")
    arguments = parser.parse_args()
    commands, others = published(arguments.checkout)
    if not commands:
        parser.error(f"{arguments.checkout} holds no recipes.")
    refused = {command: message for command in sorted(commands) if (message := refusal(command))}
    if arguments.verbose:
        for command, message in refused.items():
            print(f"{shlex.join(command)}\n    {message}")
    for reason, count in Counter(map(cause, refused.values())).most_common():
        print(f"{count:4}  {reason}")
    passed = len(commands) - len(refused)
    print(
        f"{passed} of {len(commands)} commands for text models pass ({passed / len(commands):.1%})."
    )
    print(f"{len(others)} more are for speech, images, video or embeddings.")


if __name__ == "__main__":
    main()
