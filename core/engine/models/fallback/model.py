"""Any other decoder: transformers' own class, with our paged attention in place of its own."""

import copy
import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoModelForImageTextToText

from engine._errors import ModelError
from engine.contract import Attend, EngineError, Feature, Forward
from engine.models.checkpoints.repository import Repository
from engine.models.config import read_config
from engine.models.definition import Definition, model_spec, stated_architectures
from engine.models.fallback.inspection import (
    TRACING_ATTENTION,
    UnsupportedModel,
    check_config,
    check_module,
    trace_attention_layers,
)
from engine.models.fallback.text_only import drop_towers
from engine.models.fallback.weights import place_weights
from engine.models.layers.builder import Builder

logger = logging.getLogger(__name__)

_PAGED = "engine_paged"


@dataclass(frozen=True, kw_only=True)
class TransformersModel(Definition):
    repository: Repository
    trust_remote_code: bool
    overrides: Mapping[str, Any] | None
    settings: str
    """The config as JSON, for the fingerprint. Each worker parses its own, since classes from
    remote code cannot be unpickled there."""

    def build(self, builder: Builder[Any]) -> Forward[Any]:
        config = read_config(self.repository, self.trust_remote_code, self.overrides)
        module, _ = _without_weights(config, _PAGED, self.trust_remote_code)
        device = place_weights(module, builder)

        def forward(
            token_ids: Tensor, positions: Tensor, logit_rows: Tensor, attend: Attend[Tensor]
        ) -> Tensor:
            layers = iter(range(len(self.spec.layers)))
            # The packed tokens run as one sequence. Only attention mixes tokens, and that is ours.
            logits: Tensor = module(
                input_ids=token_ids.long()[None],
                position_ids=positions.long()[None],
                logits_to_keep=logit_rows.long(),
                use_cache=False,
                engine_attend=lambda q, k, v: attend(next(layers), q, k, v),
            ).logits
            return logits[0]

        if not _is_tokenwise(forward, device):
            raise _refusal(self.spec.architecture, "it mixes tokens outside attention")
        return forward

    def parameter_shapes(self) -> list[tuple[int, ...]]:
        config = read_config(self.repository, self.trust_remote_code, self.overrides)
        module, _ = _without_weights(config, TRACING_ATTENTION, self.trust_remote_code)
        return [tuple(parameter.shape) for parameter in module.parameters()]


def through_transformers(
    config: Any,
    repository: Repository,
    trust_remote_code: bool,
    overrides: Mapping[str, Any] | None = None,
) -> TransformersModel:
    name = (stated_architectures(config) or [config.model_type])[0]
    try:
        check_config(config)
        # On a copy: transformers overwrites the dtype with the one that it builds in.
        module, towers = _without_weights(
            copy.deepcopy(config), TRACING_ATTENTION, trust_remote_code
        )
        check_module(module, name)
        text = module.config.get_text_config()
        text.dtype = config.get_text_config().dtype or config.dtype
        spec = model_spec(text, name, trace_attention_layers(module), Feature.TORCH_MODULES)
        max_positions = text.max_position_embeddings
    except UnsupportedModel as reason:
        raise _refusal(name, str(reason)) from None
    except EngineError:
        raise
    except Exception as error:  # The model's code may raise anything.
        detail = " ".join(str(error).split())[:200]
        detail += " (with --hf-overrides, which may be the cause)" if overrides else ""
        raise _refusal(name, f"{type(error).__name__}: {detail}") from error
    logger.info("%s runs on transformers' code, with the engine's paged attention.", name)
    return TransformersModel(
        spec=spec,
        max_positions=max_positions,
        unused=towers,
        repository=repository,
        trust_remote_code=trust_remote_code,
        overrides=overrides,
        settings=config.to_json_string(),
    )


def _refusal(name: str, reason: str) -> ModelError:
    return ModelError(
        f"The architecture {name} is not implemented, and cannot run on transformers' code with "
        f"paged attention: {reason.rstrip('.')}. Use another model."
    )


def _without_weights(
    config: Any, attention: str, trust_remote_code: bool
) -> tuple[Any, tuple[str, ...]]:
    """The module, and the names of the towers that were taken out of it.

    Its parameters are on the meta device. Its buffers, which no file holds, are real.
    """
    remote = trust_remote_code and type(config).__module__.startswith("transformers_modules")
    multimodal = config.get_text_config() is not config
    auto = AutoModelForImageTextToText if multimodal and not remote else AutoModelForCausalLM
    with parameters_on_meta():
        module = auto.from_config(
            config, attn_implementation=attention, trust_remote_code=remote, dtype=torch.float32
        )
    return module.eval(), drop_towers(module) if multimodal else ()


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if threading.get_ident() != thread or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _paged_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, engine_attend: Any, **__: Any
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1).to(v.dtype).contiguous() for x in (q, k, v))
    return engine_attend(q, k, v).reshape(1, *q.shape), None


def _is_tokenwise(forward: Forward[Tensor], device: torch.device) -> bool:
    """Whether only attention mixes tokens: with it stubbed out, their order must not matter."""

    def per_token_attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        return (v * (q.float() * k.float()).mean(-1, keepdim=True).sigmoid().to(v.dtype)).flatten(1)

    order = torch.arange(4, dtype=torch.int32, device=device)
    forwards = forward(order + 3, order, order, per_token_attention)
    backwards = forward(order.flip(0) + 3, order.flip(0), order, per_token_attention).flip(0)
    if not all((logits < torch.inf).all() for logits in (forwards, backwards)):
        raise ModelError(
            "The model gives logits that are not numbers, or are infinite. "
            "Try --dtype float32, and check that its weights are not damaged."
        )
    # A model may rule tokens out with minus infinity.
    forwards, backwards = (logits.nan_to_num(neginf=0) for logits in (forwards, backwards))
    tolerance = 1e-3 if forwards.dtype == torch.float32 else 0.1
    return bool((forwards - backwards).abs().max() <= tolerance * forwards.abs().max())


AttentionInterface.register(_PAGED, _paged_attention)
