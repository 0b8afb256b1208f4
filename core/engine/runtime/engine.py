"""A running engine. `LLM`, the command line and the server all go through it."""

import threading
from contextlib import ExitStack

from engine._settings import Settings
from engine.contract import Host
from engine.models.generation import generation_defaults
from engine.models.memory import allocating
from engine.platforms.selection import Selection
from engine.runtime.cache_plan import plan_cache
from engine.runtime.executors.launch import Launcher
from engine.runtime.executors.rank import SMALLER_CACHE, Job
from engine.runtime.intake import Intake
from engine.runtime.loop import StepLoop
from engine.runtime.model_reader import ModelReader
from engine.runtime.planning import long_rope_after, plan_speculation
from engine.runtime.platform_choice import first_that_fits
from engine.scheduling.cache import Cache
from engine.scheduling.groups import group_windows
from engine.scheduling.room import Limits
from engine.scheduling.scheduler import Scheduler


class Engine:
    """Make requests with `intake`, and run them with `loop`."""

    def __init__(self, settings: Settings, host: Host, selection: Selection) -> None:
        with ExitStack() as unless_started:
            launcher = Launcher(settings, selection, unless_started)
            reader = ModelReader(settings, host.packages, on_miss=launcher.import_torch)
            self._start(settings, selection, launcher, reader)
            unless_started.pop_all()

    def prepare_for_chat(self) -> None:
        """Begin to load what a chat template needs, and return at once."""
        if tokenizer := self.intake.optional_tokenizer:
            threading.Thread(target=lambda: tokenizer.pretrained, name="engine-tokenizer").start()

    def _start(
        self, settings: Settings, selection: Selection, launcher: Launcher, reader: ModelReader
    ) -> None:
        repository = reader.repository
        definition, eos_token_id = reader.definition()
        selection, config = first_that_fits(settings, selection, definition)
        weights = None if settings.load_format == "dummy" else repository
        job = Job(platform=selection.name, config=config, definition=definition, weights=weights)
        executor, jobs = launcher.launch(job)

        defaults = generation_defaults(repository, eos_token_id, settings.generation_config)
        tokenizer = None if settings.skip_tokenizer_init else reader.tokenizer()
        self.intake = Intake(settings, config, tokenizer, defaults)
        prefix_caching = settings.enable_prefix_caching
        budgets = executor.load(jobs)
        plan = plan_cache(budgets, config, settings.kv_cache_memory_bytes, prefix_caching)
        executor.allocate(plan)

        limits = Limits(
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            max_logit_rows=config.max_logit_rows,
        )
        with allocating("the list of KV blocks", SMALLER_CACHE):
            block_size, windows = config.capabilities.block_size, group_windows(config.model)
            cache = Cache(plan, block_size, windows, prefix_caching=prefix_caching)
        scheduler = Scheduler(
            limits,
            config.capabilities,
            cache,
            vocab_size=config.model.vocab_size,
            speculation=plan_speculation(settings, config),
            long_rope_after=long_rope_after(definition, config),
        )
        self.loop = StepLoop(scheduler, executor)
