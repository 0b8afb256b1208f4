"""A running engine. `LLM`, the command line and the server all go through it."""

import threading
from contextlib import ExitStack

from engine._settings import Settings
from engine.contract import Host
from engine.models.generation import generation_defaults
from engine.models.memory import allocating
from engine.platforms.host_memory import HostMemory, host_memory
from engine.platforms.selection import Selection
from engine.runtime.cache_plan import plan_cache
from engine.runtime.executors.launch import Launcher
from engine.runtime.executors.rank import SMALLER_CACHE, Job
from engine.runtime.intake import Intake
from engine.runtime.loop import StepLoop
from engine.runtime.memory.checks import check_before_loading, with_context_that_fits
from engine.runtime.memory.planner import Planner
from engine.runtime.model_reader import ModelReader
from engine.runtime.planning import long_rope_after, plan_speculation
from engine.runtime.platform_choice import Choice, log_choice
from engine.runtime.router import Loop
from engine.scheduling.cache import Cache
from engine.scheduling.groups import group_windows
from engine.scheduling.room import Limits
from engine.scheduling.scheduler import Scheduler


class Engine:
    """Make requests with `intake`, and run them with `loop`."""

    def __init__(self, settings: Settings, host: Host, selection: Selection) -> None:
        with ExitStack() as unless_started:
            launcher = Launcher(settings, selection, unless_started)
            memory = host_memory(host)  # Before imports take some, which estimates include.
            reader = ModelReader(settings, host.packages, launcher.import_torch, preview=True)
            choice = _plan(settings, selection, reader, memory)
            self._start(settings, choice, launcher, reader)
            unless_started.pop_all()

    def prepare_for_chat(self) -> None:
        """Begin to load what a chat template needs, and return at once."""
        if tokenizer := self.intake.optional_tokenizer:
            threading.Thread(target=lambda: tokenizer.pretrained, name="engine-tokenizer").start()

    def _start(
        self, settings: Settings, choice: Choice, launcher: Launcher, reader: ModelReader
    ) -> None:
        repository, selection, config = reader.repository, choice.selection, choice.config
        definition, eos_token_id = reader.definition()
        weights = None if settings.load_format == "dummy" else repository
        job = Job(platform=selection.name, config=config, definition=definition, weights=weights)
        executor, jobs = launcher.launch(job)

        defaults = generation_defaults(repository, eos_token_id, settings.generation_config)
        tokenizer = None if settings.skip_tokenizer_init else reader.tokenizer()
        self.intake = Intake(settings, config, tokenizer, defaults)
        prefix_caching = settings.enable_prefix_caching
        budgets = executor.load(jobs)
        config = with_context_that_fits(settings, config, budgets)
        self.intake.limit_context(config.max_model_len)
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
        self.replicas = [StepLoop(scheduler, executor)]
        self.loop: Loop = self.replicas[0]


def _plan(
    settings: Settings, selection: Selection, reader: ModelReader, memory: HostMemory | None
) -> Choice:
    """No weight is downloaded until the model is known to have a chance."""
    if not reader.can_plan:
        reader.download_previewed()
    planner = Planner(selection, reader.definition()[0], reader, memory)
    plan = planner.plan(settings)
    log_choice(plan.choice, settings, selection, planner.definition)
    check_before_loading(planner, plan)
    reader.download_previewed()
    return plan.choice
