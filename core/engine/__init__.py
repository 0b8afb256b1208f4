"""An LLM inference engine whose hardware plugins do not break."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine._async_llm import AsyncEngineArgs as AsyncEngineArgs
    from engine._async_llm import AsyncLLM as AsyncLLM
    from engine._async_llm import AsyncLLMEngine as AsyncLLMEngine
    from engine._errors import ConfigError as ConfigError
    from engine._errors import EngineDeadError as EngineDeadError
    from engine._errors import ModelError as ModelError
    from engine._errors import PlatformError as PlatformError
    from engine._errors import RequestError as RequestError
    from engine._llm import LLM as LLM
    from engine._outputs import CompletionOutput as CompletionOutput
    from engine._outputs import Logprob as Logprob
    from engine._outputs import RequestOutput as RequestOutput
    from engine._params import RequestOutputKind as RequestOutputKind
    from engine._params import SamplingParams as SamplingParams
    from engine._prompts import TextPrompt as TextPrompt
    from engine._prompts import TokensPrompt as TokensPrompt
    from engine._structured import StructuredOutputsParams as StructuredOutputsParams
    from engine.contract import EngineError as EngineError

# Imported on first use: a plugin that imports `engine.contract` loads nothing else of core.
_MODULES = {
    "AsyncEngineArgs": "_async_llm",
    "AsyncLLM": "_async_llm",
    "AsyncLLMEngine": "_async_llm",
    "CompletionOutput": "_outputs",
    "ConfigError": "_errors",
    "EngineDeadError": "_errors",
    "EngineError": "contract",
    "LLM": "_llm",
    "Logprob": "_outputs",
    "ModelError": "_errors",
    "PlatformError": "_errors",
    "RequestError": "_errors",
    "RequestOutput": "_outputs",
    "RequestOutputKind": "_params",
    "SamplingParams": "_params",
    "StructuredOutputsParams": "_structured",
    "TextPrompt": "_prompts",
    "TokensPrompt": "_prompts",
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
