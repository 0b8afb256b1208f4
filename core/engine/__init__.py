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
    from engine._lora_request import LoRARequest as LoRARequest
    from engine._outputs import CompletionOutput as CompletionOutput
    from engine._outputs import Logprob as Logprob
    from engine._outputs import RequestOutput as RequestOutput
    from engine._params import RequestOutputKind as RequestOutputKind
    from engine._params import SamplingParams as SamplingParams
    from engine._pooling import ClassificationOutput as ClassificationOutput
    from engine._pooling import EmbeddingOutput as EmbeddingOutput
    from engine._pooling import PoolingParams as PoolingParams
    from engine._pooling import PoolingRequestOutput as PoolingRequestOutput
    from engine._pooling import ScoringOutput as ScoringOutput
    from engine._prompts import TextPrompt as TextPrompt
    from engine._prompts import TokensPrompt as TokensPrompt
    from engine._structured import StructuredOutputsParams as StructuredOutputsParams
    from engine.contract import EngineError as EngineError

# Imported on first use: a plugin that imports `engine.contract` loads nothing else of core.
_MODULES = {
    "AsyncEngineArgs": "_async_llm",
    "AsyncLLM": "_async_llm",
    "AsyncLLMEngine": "_async_llm",
    "ClassificationOutput": "_pooling",
    "CompletionOutput": "_outputs",
    "ConfigError": "_errors",
    "EmbeddingOutput": "_pooling",
    "EngineDeadError": "_errors",
    "EngineError": "contract",
    "LLM": "_llm",
    "LoRARequest": "_lora_request",
    "Logprob": "_outputs",
    "ModelError": "_errors",
    "PlatformError": "_errors",
    "PoolingParams": "_pooling",
    "PoolingRequestOutput": "_pooling",
    "RequestError": "_errors",
    "RequestOutput": "_outputs",
    "RequestOutputKind": "_params",
    "SamplingParams": "_params",
    "ScoringOutput": "_pooling",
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
