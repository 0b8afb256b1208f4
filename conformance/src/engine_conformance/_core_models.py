"""What the kit takes from core's private code for models. Unlike `_core`, using it loads torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from engine._settings import Settings
from engine.contract import Forward, ModelSource, Ops, WorkerConfig
from engine.models.checkpoints.checkpoint import Checkpoint
from engine.models.checkpoints.checkpoint import DummyCheckpoint as DummyCheckpoint
from engine.models.checkpoints.repository import Repository as Repository
from engine.models.definition import Definition as Definition
from engine.models.ladder.lowering import EVERY_FEATURE
from engine.models.ladder.lowering import lowered as lowered
from engine.models.ladder.lowering import rung as rung
from engine.models.layers.builder import Builder
from engine.models.layers.decoder import Block as Block
from engine.models.layers.decoder import Decoder as Decoder
from engine.models.memory import is_out_of_memory as is_out_of_memory
from engine.models.sharding import Shard
from engine.models.source import model_source as model_source
from engine.platforms.host import this_host
from engine.platforms.selection import Selection
from engine.runtime.startup.model_reader import ModelReader
from engine.runtime.startup.planning import plan_worker
from engine_conformance._running._fixtures._platform import PlatformUnderTest


def family_names() -> list[str]:
    from engine.models.registry import FAMILIES  # It imports transformers.

    return list(FAMILIES)


def defined(settings: dict[str, Any], folder: str) -> Definition:
    """From the content of a config.json. Only transformers' own classes read it from the folder."""
    from engine.models.config import parse_config
    from engine.models.registry import define

    repository = Repository(folder)
    return define(parse_config(settings, repository, False), repository)


def model_reader(name: str, real_weights: bool) -> ModelReader:
    settings = Settings(model=name, load_format="auto" if real_weights else "dummy")
    return ModelReader(
        settings, this_host().packages, on_miss=lambda: None, preview=not real_weights
    )


def with_blocks(model: Decoder, blocks: list[Block]) -> Decoder:
    fewer = replace(model, blocks=tuple(blocks))
    return replace(fewer, spec=fewer.share(1, EVERY_FEATURE))


def planned(
    under_test: PlatformUnderTest, definition: Definition, settings: Mapping[str, Any]
) -> WorkerConfig:
    """What core would start a worker with. `settings` are keywords of `LLM`."""
    asked = Settings(
        model=definition.spec.architecture,
        platform=under_test.name,
        platform_option=under_test.options,
        simulate=under_test.simulate,
        **settings,
    )
    selection = Selection(
        under_test.name,
        under_test.platform,
        under_test.probe,
        known_features=under_test.known_features,
    )
    return plan_worker(asked, selection, definition)


def source_with(checkpoint: Checkpoint, model: Definition, config: WorkerConfig) -> ModelSource:
    """As `model_source`, with weights that are in no file."""

    def build(ops: Ops[Any]) -> Forward[Any]:
        builder = Builder(
            ops=ops,
            checkpoint=checkpoint,
            shard=Shard(),
            hidden_size=config.model.hidden_size,
            max_model_len=config.max_model_len,
            features=config.model.requires,
            aliases=model.aliases,
        )
        return model.build(builder)

    dummy = model_source(model, None, config.max_model_len, Shard(), config)
    fingerprint = f"{dummy.fingerprint}-{checkpoint.fingerprint}"
    return ModelSource(spec=config.model, build=build, fingerprint=fingerprint)
