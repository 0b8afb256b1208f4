"""The shapes of the weights of a model that runs on transformers' class."""

from engine.models.config import read_config
from engine.models.fallback.inspection import TRACING_ATTENTION
from engine.models.fallback.model import TransformersModel, _without_weights


def parameter_shapes(model: TransformersModel) -> list[tuple[int, ...]]:
    config = read_config(model.repository, model.trust_remote_code, model.overrides)
    module, _ = _without_weights(config, TRACING_ATTENTION, model.trust_remote_code)
    return [tuple(parameter.shape) for parameter in module.parameters()]
