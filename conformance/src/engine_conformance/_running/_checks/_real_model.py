"""Lists the checks of `--model`. Their code loads torch, so it is imported only when one runs."""

from importlib import import_module

from engine_conformance._running._checks._registry import Check

_MODULE = "engine_conformance._real_model._checks"
MODEL_FILE = "model.pickle"
"""In the run's folder: the `Model` that the parent prepared."""


def _check(name: str, description: str, fix: str, blocking: bool = False) -> Check:
    return Check(
        id=f"model.{name}",
        description=description,
        run=lambda harness: getattr(import_module(_MODULE), name)(harness),
        suspect="platform.create_worker",
        fix=fix,
        blocking=blocking,
    )


_FIX_THE_OP = "Compare the named op with the sdk's, on the model's shapes and in this dtype."
_ALL = (
    _check(
        "runs",
        "the platform takes the model, loads it, and runs prefill and decode steps",
        "Handle this model's shapes and stored dtype, and declare the features that it needs.",
        blocking=True,
    ),
    _check(
        "logprobs", "logprobs are those of `cpu`, in the default dtype", _FIX_THE_OP, blocking=True
    ),
    _check(
        "greedy",
        "each greedy token is the likeliest on `cpu`, or ties with it",
        "Take the largest logit at temperature 0, also in a vocabulary of this size.",
    ),
    _check("dtypes", "logprobs are those of `cpu` in each other dtype", _FIX_THE_OP),
)
MODEL_CHECKS = {check.id: check for check in _ALL}
