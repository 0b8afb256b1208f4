"""The shapes of the weights of a model that runs on transformers' class."""

from engine.models.config import read_config
from engine.models.fallback.inspection import SURVEY
from engine.models.fallback.model import TransformersModel, _without_weights


def parameter_shapes(model: TransformersModel) -> list[tuple[int, ...]]:
    config = read_config(model.repository, model.trust_remote_code, model.overrides)
    module, _ = _without_weights(config, SURVEY, model.trust_remote_code)
    return [tuple(parameter.shape) for parameter in module.parameters()]
