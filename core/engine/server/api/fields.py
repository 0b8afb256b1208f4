"""The request fields and limits that several APIs share."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, StrictInt, model_validator

from engine._errors import RequestError
from engine.text.chat import Chat, render_chat, render_chat_with_images
from engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from engine.runtime.intake import Intake

_Item = TypeVar("_Item")
# Validation stops at the first bad item, or a long list would make an error for each.
FailFastList = Annotated[list[_Item], Field(fail_fast=True)]

Prompts = str | FailFastList[StrictInt] | FailFastList[str] | FailFastList[FailFastList[StrictInt]]
"""A text or its token ids, or a list of either."""

MAX_TOOLS = 512
# Half of the queue's default limit, so that no one request fills it.
MAX_CHOICES = 2048

# Release 1.0 ignored `strict`, so a value that is not a boolean must not be an error.
StrictFlag = Annotated[
    bool | None, BeforeValidator(lambda value: value if isinstance(value, bool) else None)
]


class RequestModel(BaseModel):
    """A null counts as absent, and an unknown field is ignored."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        cls._refuse_unimplemented(fields)
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def _refuse_unimplemented(cls, fields: dict[str, Any]) -> None:
        pass


class Function(RequestModel):
    name: str = Field(pattern=r"^[\w.:/ -]+$", max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: StrictFlag = None


class Tool(RequestModel):
    type: Literal["function"] = "function"
    function: Function


class TemplateFields(RequestModel):
    """What a chat template is given beside the messages."""

    tools: FailFastList[Tool] = Field([], max_length=MAX_TOOLS)
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None

    @classmethod
    def _refuse_unimplemented(cls, fields: dict[str, Any]) -> None:
        super()._refuse_unimplemented(fields)
        if fields.get("documents"):
            raise RequestError("documents is not implemented. Put their text in a message.")
        if fields.get("chat_template"):
            raise RequestError("A request cannot bring a chat_template. Use --chat-template.")

    def render(self, tokenizer: Tokenizer, messages: list[dict[str, Any]]) -> str:
        return render_chat(tokenizer, messages, **self._template_options())

    def render_with_images(self, intake: "Intake", messages: list[dict[str, Any]]) -> Chat:
        options, placeholder = self._template_options(), intake.images.placeholder
        chat = render_chat_with_images(intake.tokenizer, messages, placeholder, **options)
        if chat.images and (self.mm_processor_kwargs or self.media_io_kwargs):
            raise RequestError(
                "mm_processor_kwargs and media_io_kwargs are not implemented for one request. "
                "Leave them out, and start the server with --mm-processor-kwargs."
            )
        return chat

    def _template_options(self) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        if effort := self.reasoning_effort:
            implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools],
            "chat_template_kwargs": implied | self.chat_template_kwargs,
        }
