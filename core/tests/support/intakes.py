"""An intake with no model behind it."""

from types import SimpleNamespace

from engine._settings import Settings
from engine.runtime.adapters import Adapters
from engine.runtime.images.inputs import ImageInputs
from engine.runtime.intake import Intake


def bare_intake(vocab_size, max_model_len, tokenizer=None):
    settings, model = Settings(model="tiny"), SimpleNamespace(vocab_size=vocab_size, lora=None)
    config = SimpleNamespace(max_model_len=max_model_len, model=model)
    defaults = SimpleNamespace(sampling={}, end_ids=())
    images = ImageInputs(settings, None, config, None, tokenizer)
    adapters = Adapters(settings, None, config, None)
    return Intake(settings, config, tokenizer, defaults, None, images, adapters)
