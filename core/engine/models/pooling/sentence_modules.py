"""From the modules of sentence-transformers to a head and a pooler."""

from dataclasses import replace
from typing import Any, get_args

from engine._errors import ModelError
from engine.models.definition import not_implemented
from engine.models.pooling.heads import Head
from engine.models.pooling.pooler import (
    Dense,
    Difference,
    Function,
    LayerNorm,
    Mode,
    Module,
    Pooler,
)
from engine.models.pooling.sentence_files import Json, SavedModule, SentenceFiles

# In the order in which their results are joined.
_OLD_MODES: dict[str, Mode] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_FUNCTIONS: dict[str, Function] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
}
_KINDS = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
_OUTPUTS = {
    "feature-extraction": "last_hidden_state",
    "sequence-classification": "logits",
    "text-generation": "logits",
}
_TOKENIZER_ARGUMENTS = ("tokenizer_args", "processor_kwargs")
_LOADING_ARGUMENTS = (
    *("model_args", "model_kwargs", "config_args", "config_kwargs"),
    *_TOKENIZER_ARGUMENTS,
    "tokenizer_name_or_path",
)
_WITHOUT_EFFECT = {"trust_remote_code", "padding", "padding_side", "truncation", "restore_suffix"}


def function_named(path: str) -> Function:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in _FUNCTIONS:
        raise not_implemented(f"the activation {path}")
    return _FUNCTIONS[name]


def transformer_task(files: SentenceFiles) -> str:
    """The first module's `transformer_task`. It refuses modules that are not implemented."""
    for module in files.modules:
        if module.kind not in _KINDS:
            raise ModelError(
                f"This model's modules.json has {module.kind}, which is not implemented. "
                f"Use a model whose modules are among: {', '.join(_KINDS)}."
            )
    kind = files.model.get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise not_implemented(f"the sentence-transformers type {kind}")
    first = files.modules[0]
    if first.kind != "Transformer" or first.folder != ".":
        raise not_implemented(f"{first.kind} in {first.folder} as its first module")
    if (task := first.config.get("transformer_task", "feature-extraction")) not in _OUTPUTS:
        raise not_implemented(f"transformer_task = {task!r}")
    for name, output in first.config.get("modality_config", {}).items():
        if name in ("text", "message") and output["method_output_name"] != _OUTPUTS[task]:
            raise not_implemented(f"method_output_name = {output['method_output_name']!r}")
    return str(task)


def logit_score(files: SentenceFiles) -> tuple[Head, tuple[Module, ...]]:
    _, *rest = files.modules
    if [module.kind for module in rest] != ["LogitScore"]:
        raise not_implemented("modules other than LogitScore after a language model")
    true, false = rest[0].config["true_token_id"], rest[0].config.get("false_token_id")
    if false is None:
        return Head(token_ids=(true,)), ()
    return Head(token_ids=(false, true)), (Difference(),)


def pooled(files: SentenceFiles, width: int, modes: tuple[Mode, ...] | None) -> Pooler:
    """The pooler of a model that returns hidden states. `modes` override those in the files."""
    rest = [item for item in files.modules[1:] if item.kind != "Dropout"]
    if not rest or (pooling := rest.pop(0)).kind != "Pooling":
        raise not_implemented("no Pooling after its Transformer, in modules.json")
    if not pooling.config:
        raise ModelError(f"This model lacks {pooling.folder}/config.json. Download it again.")
    modes = modes or _modes(pooling.config)
    modules, size = list[Module](), width * len(modes)
    for saved in rest:
        modules.append(module := _module(saved, size))
        size = module.outputs if isinstance(module, Dense) else size
    is_embedder = files.model.get("model_type") != "CrossEncoder"
    normalized = is_embedder and modules[-1:] == ["normalize"]
    return Pooler(
        task="embed" if is_embedder else "classify",
        size=size,
        modes=modes,
        modules=tuple(modules[:-1] if normalized else modules),
        activation="normalize" if normalized else "identity",
        dimensions=min(size, int(files.model.get("truncate_dim") or size)),
        pools_prompt=bool(pooling.config.get("include_prompt", True)),
    )


def with_text_settings(pooler: Pooler, files: SentenceFiles) -> Pooler:
    config = files.modules[0].config
    processing = config.get("processing_kwargs") or {}
    arguments = {name: config.get(name) for name in (*_LOADING_ARGUMENTS, "query_expansion")}
    arguments |= {f"processing_kwargs.{name}": processing.get(name) for name in ("text", "common")}
    for name, given in arguments.items():
        if isinstance(given, dict):
            given = given.keys() - _WITHOUT_EFFECT - {"max_length", "model_max_length"}
        if given:
            raise not_implemented(f"{name} in sentence_bert_config.json")
    prompts = {name: text or "" for name, text in (files.model.get("prompts") or {}).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise ValueError("each prompt must be a text")
    default = files.model.get("default_prompt_name")
    pooler = replace(
        pooler,
        prompts=tuple(prompts.items()),
        default_prompt=prompts[default] if default else "",
        lower_case=bool(config.get("do_lower_case")),
    )
    if (message := config.get("modality_config", {}).get("message")) is None:
        return pooler
    variables = processing.get("chat_template") or {}
    return replace(
        pooler,
        text_format="structured_chat" if message.get("format") == "structured" else "chat",
        template_variables=tuple(
            item for item in variables.items() if item[0] not in {*_WITHOUT_EFFECT, "max_length"}
        ),
    )


def length_limit(files: SentenceFiles) -> int | None:
    config = files.modules[0].config if files.modules else {}
    processing = config.get("processing_kwargs") or {}
    places: list[Any] = [
        *((processing.get(name) or {}).get("max_length") for name in ("chat_template", "text")),
        *((config.get(name) or {}).get("model_max_length") for name in _TOKENIZER_ARGUMENTS),
        config.get("max_seq_length"),
        files.tokenizer_limit,
    ]
    limit = next(filter(None, places), None)
    if limit is not None and int(limit) < 1:
        raise ValueError(f"its length limit is {limit}")
    return limit and int(limit)


def _modes(config: Json) -> tuple[Mode, ...]:
    old = [mode for key, mode in _OLD_MODES.items() if config.get(f"pooling_mode_{key}")]
    stated: Any = config.get("pooling_mode") or old or "mean"
    modes: tuple[Any, ...] = tuple([stated] if isinstance(stated, str) else stated)
    for mode in modes:
        if mode not in get_args(Mode):
            raise not_implemented(f"pooling_mode = {mode!r}")
    return modes


def _module(saved: SavedModule, width: int) -> Module:
    config = saved.config
    for key in ("module_input_name", "module_output_name"):
        if config.get(key) not in (None, "sentence_embedding", "scores"):
            raise not_implemented(f"{key} = {config[key]!r} in {saved.folder}")
    if saved.kind == "Normalize":
        return "normalize"
    if saved.kind == "LayerNorm":
        return LayerNorm(folder=saved.folder, width=width)
    if saved.kind != "Dense":
        raise not_implemented(f"{saved.kind} after its Pooling, in modules.json")
    if config["in_features"] != width:
        raise ValueError(f"{saved.folder} takes {config['in_features']} values, and gets {width}")
    return Dense(
        folder=saved.folder,
        inputs=width,
        outputs=int(config["out_features"]),
        bias=bool(config.get("bias", True)),
        activation=function_named(config.get("activation_function", "torch.nn.Tanh")),
        residual=bool(config.get("use_residual")),
    )
