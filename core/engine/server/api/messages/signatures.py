"""A thinking block's signature, which clients send back unread. It proves nothing here."""

from base64 import b64decode, b64encode
from contextlib import suppress

# Never empty, since clients drop a block whose signature is.
_PREFIX = "engine:"


def signature(omitted: str = "") -> str:
    """ReasoningStart that the client asked not to see travels in it, for the model's next turn."""
    return _PREFIX + b64encode(omitted.encode()).decode()


def omitted_thinking(signature: object) -> str:
    """Another server's signature holds none that can be read."""
    if isinstance(signature, str) and signature.startswith(_PREFIX):
        with suppress(ValueError):
            return b64decode(signature.removeprefix(_PREFIX)).decode()
    return ""
