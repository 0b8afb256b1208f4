"""The engine's settings. Each is both a keyword of `LLM` and a flag of the command line."""

import json
import os
import warnings
from argparse import ArgumentTypeError
from collections.abc import Collection, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from math import inf
from typing import Any, Self, cast

from engine._errors import ConfigError
from engine._speculation import SpeculativeConfig
from engine._vllm_flags import VLLM_LOAD_FORMATS, without_vllm_flags

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
CHECKPOINT_FORMATS = {
    **{n: n for n in ("awq", "compressed-tensors", "fp8", "gguf", "gptq", "modelopt", "mxfp4")},
    "awq_marlin": "awq",
    "fbgemm_fp8": "fp8",
    "gptq_marlin": "gptq",
    "modelopt_fp4": "modelopt",
}
"""Values of --quantization that name a checkpoint's format. Some are vLLM's kernels for it."""
LONGEST_THAT_FITS = -1
"""What `--max-model-len auto` is stored as."""
_PATHS = (
    "model",
    "tokenizer",
    "download_dir",
    "generation_config",
    "chat_template",
    "allowed_local_media_path",
)


def setting(default: Any, help: str, **flag: Any) -> Any:
    """A field with its help, and argparse's `type`, `choices`, `nargs` or `metavar` for its flag.

    `Settings` also checks a field by its `choices`, its `minimum` and the metavar JSON.
    """
    return field(default=default, metadata={"help": help, **flag})


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def unknown_name_message(name: str, known: Collection[str]) -> str:
    """The message for an unknown flag or keyword, with the closest known one if any is close."""
    from difflib import get_close_matches

    by_name = {item.strip("-"): item for item in known}
    typed = name.strip("-").lower()
    close = get_close_matches(typed, by_name, n=1, cutoff=0.8)
    close += [item for item in by_name if sorted(item) == sorted(typed)]
    close += [item for item in by_name if len(typed) > 2 and item.startswith(typed)]
    if close:
        return f"{name} is unknown. Did you mean {by_name[close[0]]}? If not, remove it"
    return f"{name} is not implemented. Remove it"


def parse_size(text: str) -> int:
    """An integer, or a number with a suffix: k, m, g, t for powers of 1000, capitals of 1024."""
    try:
        for power, suffix in enumerate("kmgt", start=1):
            if text[-1:].lower() == suffix:
                return int(float(text[:-1]) * (1000 if text[-1] == suffix else 1024) ** power)
        return int(text)
    except (ValueError, OverflowError) as error:
        raise ArgumentTypeError(f"{text!r} is not a size such as 4096, 4k or 2G") from error


def json_object(name: str, value: object) -> dict[str, Any]:
    """A setting's JSON text or dict as a copy in plain data, which can be sent to workers."""
    try:
        value = dict(value) if isinstance(value, Mapping) else value
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
        if isinstance(parsed, dict):
            return parsed
        cause = f"it is of the type {type(parsed).__name__}"
    except (ValueError, TypeError, RecursionError) as error:
        cause = str(error)
    raise ConfigError(
        f"""{flag_name(name)} must be a JSON object, as in '{{"key": "value"}}' ({cause})."""
    )


def _context_length(text: str) -> int:
    return LONGEST_THAT_FITS if text.strip().lower() == "auto" else parse_size(text)


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str

    platform: str | None = setting(
        None, "the hardware to run on (default: ENGINE_PLATFORM, or the best that is ready)"
    )
    platform_option: Mapping[str, Any] | None = setting(
        None, "a setting that the platform declares; may be repeated", metavar="KEY=VALUE"
    )
    simulate: bool = setting(False, "run the named platform's code without its device")
    dtype: str = setting(
        "auto",
        "the precision; auto is the platform's choice",
        choices=("auto", "float32", "float16", "bfloat16", *_DTYPE_ALIASES),
    )
    enforce_eager: bool = setting(False, "run eagerly, without capturing graphs")
    quantization: str | None = setting(
        None,
        "int8 or int4 quantizes the weights at load; other values name the checkpoint's format",
        choices=("int8", "int4", *CHECKPOINT_FORMATS),
    )
    kv_cache_dtype: str = setting(
        "auto",
        "the KV cache's precision; auto follows --dtype",
        choices=("auto", "float32", "float16", "bfloat16", "int8", "fp8", "fp8_e4m3", "fp8_e5m2"),
    )
    tensor_parallel_size: int = setting(
        1, "the devices to split the model over", type=int, minimum=1
    )
    data_parallel_size: int = setting(
        1, "the replicas of the model, each on devices of its own", type=int, minimum=1
    )
    distributed_executor_backend: str | None = setting(
        None,
        "run workers in this process (uni), in their own (mp), or on a Ray cluster",
        choices=("uni", "mp", "ray"),
    )

    revision: str | None = setting(None, "the model's branch, tag or commit on the hub")
    download_dir: str | None = setting(None, "where to keep downloads (default: under HF_HOME)")
    load_format: str = setting(
        "auto",
        "dummy runs on random weights; vLLM's other loaders mean auto",
        choices=("auto", "safetensors", "dummy", *VLLM_LOAD_FORMATS),
    )
    trust_remote_code: bool = setting(False, "run Python code that comes with the model")
    hf_overrides: Mapping[str, Any] | None = setting(
        None, "changes to the model's config.json, such as its rope_parameters", metavar="JSON"
    )
    generation_config: str = setting(
        "auto", "the sampling defaults: the model's (auto), none (vllm), or a folder's"
    )
    override_generation_config: Mapping[str, Any] | None = setting(
        None, "changes to those defaults, as in '{\"temperature\": 0.5}'", metavar="JSON"
    )
    chat_template: str | None = setting(
        None, "a Jinja template or its file, in place of the model's"
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = setting(
        None, "variables for the chat template, which a request's own override", metavar="JSON"
    )
    tokenizer: str | None = setting(None, "a tokenizer other than the model's own")
    skip_tokenizer_init: bool = setting(False, "load no tokenizer; take and give token ids only")

    max_model_len: int | None = setting(
        None,
        "the most tokens in a prompt and its output; auto or -1 takes the longest that fits "
        "(default: the model's, or with a warning the longest that fits)",
        type=_context_length,
    )
    max_num_seqs: int = setting(256, "the most sequences that run at once", type=int, minimum=1)
    max_num_batched_tokens: int = setting(
        2048, "the token budget of a step", type=parse_size, minimum=1
    )
    scheduling_policy: str = setting(
        "fcfs",
        "with priority, a request with a lower `priority` value runs first",
        choices=("fcfs", "priority"),
    )
    gpu_memory_utilization: float = setting(
        0.9, "the share of the device's memory that may be used", type=float
    )
    kv_cache_memory_bytes: int | None = setting(
        None,
        "the KV cache's size, such as 2G (default: from free memory)",
        type=parse_size,
        minimum=1,
    )
    enable_prefix_caching: bool = setting(True, "reuse the KV cache of shared prompt prefixes")
    speculative_config: Mapping[str, Any] | None = setting(
        None, 'speculative decoding, as in \'{"method": "ngram"}\'', metavar="JSON"
    )
    max_logprobs: int = setting(
        20, "the most logprobs a request may ask for a token", type=int, minimum=0
    )
    seed: int | None = setting(
        None, "seeds the requests that have no seed of their own", type=int, minimum=0
    )

    runner: str = setting(
        "auto",
        "whether the model generates text, or embeds and classifies (pooling)",
        choices=("auto", "generate", "pooling"),
    )
    convert: str = setting(
        "auto",
        "what a model that generates is used for with --runner pooling",
        choices=("auto", "none", "embed", "classify"),
    )
    pooler_config: Mapping[str, Any] | None = setting(
        None, 'changes to the pooling, as in \'{"pooling_type": "MEAN"}\'', metavar="JSON"
    )

    enable_lora: bool = setting(False, "let a request choose a LoRA adapter")
    lora_modules: Sequence[str | Mapping[str, Any]] | None = setting(
        None, "adapters, which a request's `model` names", nargs="+", metavar="NAME=PATH"
    )
    max_loras: int = setting(1, "the most adapters in a step", type=int, minimum=1)
    max_lora_rank: int = setting(16, "the highest rank of an adapter", type=int, minimum=1)
    max_cpu_loras: int | None = setting(
        None, "the adapters to keep in host memory (default: --max-loras)", type=int, minimum=1
    )

    language_model_only: bool = setting(False, "take no images, and load no vision tower")
    limit_mm_per_prompt: Mapping[str, Any] | None = setting(
        None, "the most images in a prompt, as in '{\"image\": 4}' (default: 999)", metavar="JSON"
    )
    mm_processor_kwargs: Mapping[str, Any] | None = setting(
        None, "settings for the model's image processor, such as its max_pixels", metavar="JSON"
    )
    mm_processor_cache_gb: float = setting(4, "the GiB of encoded images to keep", type=float)
    allowed_media_domains: Sequence[str] | None = setting(
        None, "the hosts from which image URLs are fetched (default: none)", nargs="+"
    )
    allowed_local_media_path: str | None = setting(
        None, "the folder from which file: URLs are read (default: none)"
    )
    max_image_bytes: int = setting(32 * 2**20, "the largest image file", type=parse_size, minimum=1)
    max_image_pixels: int = setting(
        100_000_000, "the most pixels in an image", type=parse_size, minimum=1
    )

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        keywords, warning = without_vllm_flags(keywords)
        if warning:
            warnings.warn(warning, stacklevel=3)
        if unknown := sorted(keywords.keys() - {item.name for item in fields(cls)}):
            problem = unknown_name_message(unknown[0], [item.name for item in fields(cls)])
            raise ConfigError(
                f"The setting {problem}; `engine generate --help` lists the settings, under engine."
            )
        # None asks for the default, as it does in vLLM.
        given = {name: _as_flag_value(v) for name, v in keywords.items() if v is not None}
        return cls(**given)

    def __post_init__(self) -> None:
        if not self.model or not isinstance(self.model, str):
            raise ConfigError("Name a model: a folder, or its name on the Hugging Face hub.")
        for item in fields(self):
            self._check_field(item)
        self._normalize()
        self._check_special_cases()
        self.speculation()

    def fixed_length(self) -> int | None:
        """--max-model-len if it was given as a number. The engine never shortens that."""
        return None if self.max_model_len == LONGEST_THAT_FITS else self.max_model_len

    def load_time_quantization(self) -> str | None:
        """The format to which the platform quantizes the weights at load, if any."""
        return None if self.quantization in CHECKPOINT_FORMATS else self.quantization

    def speculation(self) -> SpeculativeConfig | None:
        config = self.speculative_config
        return None if config is None else SpeculativeConfig.parse(config)

    def _check_field(self, item: Field[Any]) -> None:
        if item.type is bool and not isinstance(getattr(self, item.name), bool):
            self._refuse(item.name, "True or False")
        if (value := getattr(self, item.name)) is None:
            return
        choices, minimum = item.metadata.get("choices"), item.metadata.get("minimum")
        if choices and value not in choices:
            self._refuse(item.name, f"one of {', '.join(choices)}")
        if minimum is not None and (type(value) is not int or value < minimum):
            self._refuse(item.name, f"an integer of at least {minimum}")
        if item.metadata.get("metavar") == "JSON":
            object.__setattr__(self, item.name, json_object(item.name, value))

    def _normalize(self) -> None:
        if cast(object, self.max_model_len) == "auto":
            object.__setattr__(self, "max_model_len", LONGEST_THAT_FITS)
        object.__setattr__(self, "dtype", _DTYPE_ALIASES.get(self.dtype, self.dtype))
        for name in _PATHS:  # No shell expands the ~ of a config file or a keyword.
            if isinstance(path := getattr(self, name), str):
                object.__setattr__(self, name, os.path.expanduser(path))

    def _check_special_cases(self) -> None:
        if (length := self.max_model_len) is not None and (
            type(length) is not int or (length < 1 and length != LONGEST_THAT_FITS)
        ):
            self._refuse("max_model_len", "an integer of at least 1, or auto or -1")
        share = self.gpu_memory_utilization
        if not isinstance(share, int | float) or not 0 < share <= 1:
            self._refuse("gpu_memory_utilization", "above 0 and at most 1")
        if not isinstance(size := self.mm_processor_cache_gb, int | float) or not 0 <= size < inf:
            self._refuse("mm_processor_cache_gb", "a number of at least 0")
        if not isinstance(self.platform_option, Mapping | None):
            self._refuse("platform_option", "a dict of keys and values")
        for name, kind in ("lora_modules", str | Mapping), ("allowed_media_domains", str):
            items = getattr(self, name) or ()
            if not isinstance(items, list | tuple) or not all(isinstance(i, kind) for i in items):
                self._refuse(name, "a list of strings")
        if self.lora_modules and not self.enable_lora:
            raise ConfigError("--lora-modules needs --enable-lora. Add it.")
        if self.max_cpu_loras is not None and self.max_cpu_loras < self.max_loras:
            self._refuse("max_cpu_loras", f"at least --max-loras, which is {self.max_loras}")

    def _refuse(self, name: str, wanted: str) -> None:
        raise ConfigError(f"{flag_name(name)} must be {wanted}, not {getattr(self, name)!r}.")


def _as_flag_value(value: Any) -> Any:
    """Paths and torch's dtypes as the text that their flags would have."""
    if type(value).__module__ == "torch":
        return str(value).removeprefix("torch.")
    return os.fspath(value) if isinstance(value, os.PathLike) else value
