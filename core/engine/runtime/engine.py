"""A running engine. `LLM`, the command line and the server all go through it."""

import threading
from contextlib import ExitStack

from engine._settings import Settings
from engine._speculation import SpeculativeConfig
from engine.contract import Host, WorkerConfig
from engine.models.definition import Definition
from engine.models.generation import generation_defaults
from engine.models.memory import allocating
from engine.platforms.host_memory import HostMemory, host_memory
from engine.platforms.selection import Selection
from engine.runtime.adapters import Adapters
from engine.runtime.executors.executor import Executor
from engine.runtime.executors.launch import Launcher
from engine.runtime.executors.rank import SMALLER_CACHE, Job
from engine.runtime.executors.replica import allocate, load
from engine.runtime.images.inputs import ImageInputs
from engine.runtime.intake import Intake
from engine.runtime.loop import StepLoop
from engine.runtime.memory.cache_plan import plan_cache
from engine.runtime.memory.checks import check_before_loading, with_context_that_fits
from engine.runtime.memory.planner import Plan, Planner
from engine.runtime.pooling.loop import PoolingLoop
from engine.runtime.router import Loop, Router
from engine.runtime.startup.model_reader import ModelReader
from engine.runtime.startup.planning import long_rope_after, plan_speculation, step_limits
from engine.runtime.startup.platform_choice import log_choice
from engine.scheduling.adapters import AdapterSlots
from engine.scheduling.cache import CacheManager
from engine.scheduling.groups import group_windows
from engine.scheduling.image_embeddings import ImageEmbeddings
from engine.scheduling.pooling import PoolingScheduler
from engine.scheduling.prerequisites import Prerequisite, Prerequisites
from engine.scheduling.scheduler import Scheduler


class Engine:
    """Make requests with `intake`, and run them with `loop`.

    `replicas` has each replica's own step loop, for metrics.
    """

    def __init__(self, settings: Settings, host: Host, selection: Selection) -> None:
        self.model = settings.model
        with ExitStack() as unless_started:
            launcher = Launcher(settings, selection, unless_started)
            memory = host_memory(host)  # Before imports take some, which estimates include.
            reader = ModelReader(settings, host.packages, launcher.import_torch, preview=True)
            plan = _plan(settings, selection, reader, memory)
            self._start(plan, launcher, reader, host)
            unless_started.pop_all()

    def prepare_for_chat(self) -> None:
        """Begin to load what a chat template needs, and return at once."""
        pooler, tokenizer = self.intake.pooler, self.intake.optional_tokenizer
        if tokenizer and (pooler is None or pooler.text_format.endswith("chat")):
            threading.Thread(target=lambda: tokenizer.pretrained, name="engine-tokenizer").start()

    def _start(self, plan: Plan, launcher: Launcher, reader: ModelReader, host: Host) -> None:
        settings, repository = plan.settings, reader.repository
        selection, config = plan.choice.selection, plan.choice.config
        definition, eos_token_id = reader.definition()
        weights = None if settings.load_format == "dummy" else repository
        adapters = Adapters(settings, definition, config, weights)
        job = Job(
            platform=selection.name,
            config=config,
            definition=definition,
            weights=weights,
            max_cpu_loras=settings.max_cpu_loras or settings.max_loras,
        )
        replicas = launcher.launch(job, selection.platform, host)

        source = reader.holder_of("generation_config.json")
        defaults = generation_defaults(source, eos_token_id, settings.generation_config)
        tokenizer = None if settings.skip_tokenizer_init else reader.tokenizer()
        images = ImageInputs(settings, definition, config, repository, tokenizer)
        launcher.shared.callback(images.close)
        self.intake = Intake(
            settings, config, tokenizer, defaults, definition.pooler, images, adapters
        )
        prefix_caching = settings.enable_prefix_caching
        budgets = load(replicas, plan.estimate.memory.on_host or not selection.platform.accelerator)
        config = with_context_that_fits(settings, config, budgets)
        self.intake.limit_context(config.max_model_len)
        # One plan for all, so that any replica takes any request, and all share compiled graphs.
        cache = plan_cache(budgets, config, settings.kv_cache_memory_bytes, prefix_caching)
        allocate(replicas, cache)

        block_size, windows = config.capabilities.block_size, group_windows(config.model)
        with allocating("the list of KV blocks", SMALLER_CACHE):
            caches = [
                CacheManager(cache, block_size, windows, prefix_caching=prefix_caching)
                for _ in replicas
            ]
        speculation = plan_speculation(settings, config)
        executors = [
            Executor([rank.handle for rank in ranks], None if number else launcher.shared)
            for number, ranks in enumerate(replicas)
        ]
        self.replicas = [
            _step_loop(config, definition, *own, speculation)
            for own in zip(caches, executors, strict=True)
        ]
        self.loop: Loop = self.replicas[0]
        if len(replicas) > 1:
            self.loop = Router(
                self.replicas,
                block_size=block_size,
                cache_tokens=cache.num_blocks * block_size if prefix_caching else 0,
                max_num_seqs=config.max_num_seqs,
            )


def _step_loop(
    config: WorkerConfig,
    definition: Definition,
    cache: CacheManager,
    executor: Executor,
    speculation: SpeculativeConfig | None,
) -> StepLoop:
    model, limits, capabilities = config.model, step_limits(config), config.capabilities
    needs: list[Prerequisite] = [ImageEmbeddings()] if model.input_size else []
    if model.lora:
        needs.append(AdapterSlots(model.lora.max_loras, executor.load_lora))
    prerequisites = Prerequisites(*needs) if needs else None
    if pooler := definition.pooler:
        pooling = PoolingScheduler(
            limits,
            capabilities,
            cache,
            bidirectional=pooler.bidirectional,
            second_segment_at=pooler.second_segment_at,
            long_rope_after=long_rope_after(definition, config),
            prerequisites=prerequisites,
        )
        return PoolingLoop(pooling, executor)
    scheduler = Scheduler(
        limits,
        capabilities,
        cache,
        vocab_size=model.vocab_size,
        speculation=speculation,
        long_rope_after=long_rope_after(definition, config),
        prerequisites=prerequisites,
    )
    return StepLoop(scheduler, executor)


def _plan(
    settings: Settings, selection: Selection, reader: ModelReader, memory: HostMemory | None
) -> Plan:
    """No weight is downloaded until the estimate shows that the model may fit."""
    if not reader.can_plan:
        reader.download_previewed()
    planner = Planner(selection, reader.definition()[0], reader, memory)
    plan = planner.plan(settings)
    log_choice(plan.choice, settings, selection, planner.definition)
    check_before_loading(planner, plan)
    reader.download_previewed()
    return plan
