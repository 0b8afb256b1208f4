"""A running engine. `LLM`, the command line and the server all go through it."""

from engine._errors import ConfigError
from engine._settings import Settings
from engine.contract import WorkerConfig
from engine.models.generation import generation_defaults
from engine.models.registry import define, read_config
from engine.models.repository import Repository
from engine.platforms.selection import Selection
from engine.runtime.executors.executor import Executor
from engine.runtime.executors.process import RankProcess
from engine.runtime.executors.rank import Job
from engine.runtime.executors.thread import RankThread
from engine.runtime.intake import Intake
from engine.runtime.loop import StepLoop
from engine.runtime.planning import plan_cache, plan_worker
from engine.scheduling.room import Limits
from engine.scheduling.scheduler import Scheduler
from engine.text.tokenizer import Tokenizer


class Engine:
    """Make requests with `intake`, and run them with `loop`."""

    def __init__(self, settings: Settings, selection: Selection) -> None:
        repository = Repository(settings.model, settings.revision, settings.download_dir)
        model_config = read_config(repository)
        definition = define(model_config)
        config = plan_worker(settings, selection, definition)
        defaults = generation_defaults(repository, model_config, settings.generation_config)
        self.intake = Intake(settings, config, _tokenizer(settings, model_config), defaults)

        weights = None if settings.load_format == "dummy" else repository
        job = Job(platform=selection.name, config=config, definition=definition, weights=weights)
        executor = _executor(settings, config)
        try:
            plan = plan_cache(executor.load([job]), config, settings.kv_cache_memory_bytes)
            executor.allocate(plan)
        except BaseException:
            executor.close()
            raise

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
        )
        self.loop = StepLoop(scheduler, executor)


def _tokenizer(settings: Settings, model_config: object) -> Tokenizer | None:
    if settings.skip_tokenizer_init:
        return None
    if settings.tokenizer:
        return Tokenizer(settings.tokenizer, cache_dir=settings.download_dir)
    return Tokenizer(
        settings.model,
        config=model_config,
        revision=settings.revision,
        cache_dir=settings.download_dir,
    )


def _executor(settings: Settings, config: WorkerConfig) -> Executor:
    environments = config.capabilities.environments
    backend = settings.distributed_executor_backend or ("mp" if environments else "uni")
    if backend == "mp":
        return Executor([RankProcess(environment) for environment in environments or [{}]])
    if environments:
        raise ConfigError(
            "This platform sets up its worker's environment, so the worker needs its own process. "
            "Use --distributed-executor-backend mp."
        )
    return Executor([RankThread()])
