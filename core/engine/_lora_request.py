"""The choice of a LoRA adapter, shaped like vLLM's."""

import os
from dataclasses import dataclass

from engine._errors import RequestError


@dataclass(frozen=True)
class LoRARequest:
    """It needs `enable_lora=True`. Adapters are told apart by their content, not by name or id."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    """A folder that PEFT has saved, or its name on the Hugging Face hub."""
    base_model_name: str | None = None
    """It is not read."""
    load_inplace: bool = False
    """It is not read: a folder whose files have changed is always read again."""

    def __post_init__(self) -> None:
        if not isinstance(self.lora_path, str | os.PathLike) or not self.lora_path:
            raise RequestError('A LoRARequest needs a path, as in LoRARequest("sql", 1, "./sql").')
