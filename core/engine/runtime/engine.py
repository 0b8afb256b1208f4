"""A running engine. `LLM`, the command line and the server all go through it."""

import os
from contextlib import ExitStack

from engine._settings import Settings
from engine.models.generation import generation_defaults
from engine.models.repository import Repository
from engine.platforms.selection import Selection
from engine.runtime.executors.launch import Launcher
from engine.runtime.executors.rank import Job
from engine.runtime.intake import Intake
from engine.runtime.loop import StepLoop
from engine.runtime.planning import plan_cache, plan_worker
from engine.scheduling.room import Limits
from engine.scheduling.scheduler import Scheduler
from engine.text.tokenizer import Tokenizer


class Engine:
    """Make requests with `intake`, and run them with `loop`."""

    def __init__(self, settings: Settings, selection: Selection) -> None:
        with ExitStack() as unless_started:
            self._start(settings, selection, Launcher(settings, selection, unless_started))
            unless_started.pop_all()

    def _start(self, settings: Settings, selection: Selection, launcher: Launcher) -> None:
        # This takes seconds, which workers that were started early spend on their own imports.
        from engine.models.config import read_config
        from engine.models.registry import define

        repository = _repository(settings)
        model_config = read_config(repository, settings.trust_remote_code)
        definition = define(model_config, repository, settings.trust_remote_code)
        config = plan_worker(settings, selection, definition)
        weights = None if settings.load_format == "dummy" else repository
        job = Job(platform=selection.name, config=config, definition=definition, weights=weights)
        executor, jobs = launcher.launch(job)

        defaults = generation_defaults(repository, model_config, settings.generation_config)
        self.intake = Intake(settings, config, _tokenizer(settings, model_config), defaults)
        plan = plan_cache(executor.load(jobs), config, settings.kv_cache_memory_bytes)
        executor.allocate(plan)

        limits = Limits(
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            max_logit_rows=config.max_logit_rows,
        )
        scheduler = Scheduler(
            limits,
            config.capabilities,
            num_blocks=plan.num_blocks,
            vocab_size=config.model.vocab_size,
            prefix_caching=settings.enable_prefix_caching,
            speculation=settings.speculation(),
        )
        self.loop = StepLoop(scheduler, executor)


def _repository(settings: Settings) -> Repository:
    # Absolute, since a worker on a cluster has another working directory.
    return Repository(
        os.path.abspath(settings.model) if os.path.isdir(settings.model) else settings.model,
        settings.revision,
        settings.download_dir and os.path.abspath(settings.download_dir),
        safetensors_only=settings.load_format == "safetensors",
    )


def _tokenizer(settings: Settings, model_config: object) -> Tokenizer | None:
    if settings.skip_tokenizer_init:
        return None
    own = {} if settings.tokenizer else {"config": model_config, "revision": settings.revision}
    name = settings.tokenizer or settings.model
    return Tokenizer(name, settings.trust_remote_code, cache_dir=settings.download_dir, **own)
