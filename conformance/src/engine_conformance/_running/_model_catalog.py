"""The checks of `--model`, in the order in which they run. Importing it loads no torch."""

from importlib import import_module

from engine_conformance._running._catalog import Check

_MODULE = "engine_conformance._model._checks"
MODEL_FILE = "model.pickle"
"""In the run's folder: the `Model` that the parent prepared."""


def _check(name: str, description: str, fix: str, gate: bool = False) -> Check:
    return Check(
        id=f"model.{name}",
        description=description,
        run=lambda bench: getattr(import_module(_MODULE), name)(bench),
        blamed="platform.create_worker",
        fix=fix,
        gate=gate,
    )


_FIX_THE_OP = "Compare the named op with the sdk's, on the model's shapes and in this dtype."
_ALL = (
    _check(
        "runs",
        "the platform takes the model, loads it, and runs prefill and decode steps",
        "Handle this model's shapes and stored dtype, and declare the features that it needs.",
        gate=True,
    ),
    _check("logprobs", "logprobs are those of `cpu`, in the default dtype", _FIX_THE_OP, gate=True),
    _check(
        "greedy",
        "each greedy token is the likeliest on `cpu`, or ties with it",
        "Take the largest logit at temperature 0, also in a vocabulary of this size.",
    ),
    _check("dtypes", "logprobs are those of `cpu` in each other dtype", _FIX_THE_OP),
)
MODEL_CHECKS = {check.id: check for check in _ALL}
