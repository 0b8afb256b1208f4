"""A custom tool's free text, which the model writes as the arguments `{"input": TEXT}`."""

import json
import re
from contextlib import suppress

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MAX_OPENING_LENGTH = 64
# Characters and whole escapes. The first half of a surrogate pair waits for its second.
_READABLE = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+"
)
_MAX_ESCAPE_LENGTH = 12


def as_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class InputReader:
    """The result does not depend on how the arguments are cut into pieces."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_begun = self._has_ended = False

    def push(self, piece: str) -> str:
        """The new text."""
        if self._has_ended:
            return ""
        self._unread += piece
        if not self._has_begun:
            if not (opening := _OPENING.match(self._unread, 0, _MAX_OPENING_LENGTH)):
                return ""
            self._has_begun, self._unread = True, self._unread[opening.end() :]
        return self._read(last=False)

    def flush(self) -> str:
        """The rest, once the call has ended."""
        if self._has_begun:
            return self._read(last=True)
        with suppress(ValueError, RecursionError):
            match json.loads(self._unread):
                case dict(arguments) if [type(value) for value in arguments.values()] == [str]:
                    (text,) = arguments.values()  # The model gave it another name.
                    return str(text).encode(errors="replace").decode()
        return self._unread

    def _read(self, last: bool) -> str:
        text, at, read = self._unread, 0, []
        while readable := _READABLE.match(text, at):
            read.append(json.loads(f'"{readable[0]}"', strict=False))
            at = readable.end()
            self._has_ended = self._has_ended or text.startswith('"', at)
            if self._has_ended or len(text) - at < (1 if last else _MAX_ESCAPE_LENGTH):
                break
            read.append("\\")  # It begins no escape, so it stands for itself.
            at += 1
        self._unread = "" if self._has_ended else text[at:]
        return "".join(read)
