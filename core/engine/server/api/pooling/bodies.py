"""The request bodies for a pooling model."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, SkipValidation

from engine._errors import RequestError
from engine.runtime.pooling.inputs import PoolingOptions
from engine.server.api.fields import (
    MAX_CHOICES,
    FailFastList,
    Prompts,
    RequestModel,
    TemplateFields,
)
from engine.text.tokenizer import Tokenizer

_Texts = Annotated[str | FailFastList[str], Field(union_mode="left_to_right")]
_MAX_REPEATED_CHARACTERS = 1 << 24
_TRUNCATE = "Use truncate_prompt_tokens."
_NOT_IMPLEMENTED = {
    "max_chunks_per_doc": _TRUNCATE,
    "max_tokens_per_doc": _TRUNCATE,
    "max_tokens_per_query": _TRUNCATE,
    "rank_fields": "Send the text to rank as each document.",
    "input_type": "Use prompt_name or instruction.",
    "stream": "Leave it out.",
}


class PoolingBody(RequestModel):
    model: str | None = None
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize", "activation", "softmax")
    )
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    prompt_name: str | None = None
    instruction: str | None = None
    cache_salt: str | None = Field(None, max_length=1024)
    priority: SkipValidation[int] = 0

    @classmethod
    def _refuse_unimplemented(cls, fields: dict[str, Any]) -> None:
        super()._refuse_unimplemented(fields)
        for name, fix in _NOT_IMPLEMENTED.items():
            if fields.get(name):
                raise RequestError(f"{name} is not implemented on this route. {fix}")
        if fields.get("chat_template_kwargs") and not fields.get("messages"):
            raise RequestError("chat_template_kwargs is for messages. Use instruction.")

    @abstractmethod
    def _sizes(self) -> tuple[int, int]:
        """The number of inputs, and the characters that go before each."""

    def choice_count(self) -> int:
        count, repeated = self._sizes()
        if not 0 < count <= MAX_CHOICES:
            raise RequestError(f"There are {count} inputs. Send from 1 to {MAX_CHOICES} at once.")
        if count * (repeated + len(self.instruction or "")) > _MAX_REPEATED_CHARACTERS:
            raise RequestError(
                f"The query and instruction, once for each of {count} inputs, are over the limit "
                f"of {_MAX_REPEATED_CHARACTERS:,} characters. Split the request."
            )
        return count

    def options(self) -> PoolingOptions:
        return PoolingOptions(
            use_activation=self.use_activation,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            prompt_name=self.prompt_name,
            instruction=self.instruction,
        )


class InputBody(PoolingBody, TemplateFields):
    input: Prompts | None = Field(None, union_mode="left_to_right")
    messages: FailFastList[dict[str, Any]] | None = None
    add_generation_prompt: bool = False
    add_special_tokens: bool | None = None

    def prompts(self, tokenizer: Callable[[], Tokenizer]) -> list[Any]:
        if self.messages is None:
            return self._inputs()
        return [self.render(tokenizer(), self.messages)]

    def options(self) -> PoolingOptions:
        # A chat template writes the special tokens itself.
        add = self.messages is None if self.add_special_tokens is None else self.add_special_tokens
        return replace(super().options(), add_special_tokens=add)

    def _sizes(self) -> tuple[int, int]:
        if (self.input is None) == (self.messages is None):
            raise RequestError("Send either input or messages.")
        return len(self._inputs()), 0

    def _inputs(self) -> list[Any]:
        if isinstance(self.input, list) and not (self.input and isinstance(self.input[0], int)):
            return self.input
        return [self.input]


class EmbeddingBody(InputBody):
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"

    def options(self) -> PoolingOptions:
        return replace(super().options(), dimensions=self.dimensions)


class ScoreBody(PoolingBody):
    queries: _Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: _Texts = Field(
        validation_alias=AliasChoices("documents", "items", "text_2", "data_2")
    )

    def texts(self) -> tuple[list[str], list[str]]:
        return _listed(self.queries), _listed(self.documents)

    def _sizes(self) -> tuple[int, int]:
        queries, documents = self.texts()
        return len(documents), len(queries[0]) if len(queries) == 1 else 0


class Document(RequestModel):
    text: str


class RerankBody(PoolingBody):
    query: str
    documents: FailFastList[Annotated[str | Document, Field(union_mode="left_to_right")]]
    top_n: int = Field(0, ge=0)
    """0 is all."""
    return_documents: bool = True

    def texts(self) -> tuple[list[str], list[str]]:
        return [self.query], [d if isinstance(d, str) else d.text for d in self.documents]

    def _sizes(self) -> tuple[int, int]:
        return len(self.documents), len(self.query)


def _listed(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts
