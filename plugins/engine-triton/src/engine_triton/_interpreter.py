"""Adjusts Triton's interpreter, which runs the kernels in a simulation."""

from dataclasses import replace
from typing import Any

import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder


def configure_interpreter() -> None:
    # Its checks for integer overflow take a quarter of its time, and it ignores their results.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    interpreter_builder.create_fp_trunc = _downcast


def _downcast(source: Any, target_type: Any) -> Any:
    """Rounds to nearest even, as a GPU does.

    The interpreter's own conversion to bfloat16 truncates. That bias adds up over the layers of a
    trained model, and moves its logprobs by more than 1.
    """
    if target_type.scalar != tl.bfloat16:
        return interpreter_builder.cast_impl(source, target_type)
    bits = torch.tensor(source.data).bfloat16().view(torch.uint16)
    return TensorHandle(bits.numpy(), tl.bfloat16)
