# The public names. `__init__.py` reads this file at run time.

from ._async_llm import AsyncEngineArgs as AsyncEngineArgs
from ._async_llm import AsyncLLM as AsyncLLM
from ._async_llm import AsyncLLMEngine as AsyncLLMEngine
from ._errors import ConfigError as ConfigError
from ._errors import EngineDeadError as EngineDeadError
from ._errors import ModelError as ModelError
from ._errors import PlatformError as PlatformError
from ._errors import RequestError as RequestError
from ._llm import LLM as LLM
from ._lora_request import LoRARequest as LoRARequest
from ._outputs import CompletionOutput as CompletionOutput
from ._outputs import Logprob as Logprob
from ._outputs import RequestOutput as RequestOutput
from ._params import RequestOutputKind as RequestOutputKind
from ._params import SamplingParams as SamplingParams
from ._pooling import ClassificationOutput as ClassificationOutput
from ._pooling import EmbeddingOutput as EmbeddingOutput
from ._pooling import PoolingParams as PoolingParams
from ._pooling import PoolingRequestOutput as PoolingRequestOutput
from ._pooling import ScoringOutput as ScoringOutput
from ._prompts import TextPrompt as TextPrompt
from ._prompts import TokensPrompt as TokensPrompt
from ._structured import StructuredOutputsParams as StructuredOutputsParams
from .contract import EngineError as EngineError
