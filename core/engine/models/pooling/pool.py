"""From a step's rows to one vector for each input, in numpy and in the rank's process."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from engine.contract import Batch
from engine.models.checkpoints.repository import Repository
from engine.models.pooling.module_weights import ModuleWeights
from engine.models.pooling.pooler import (
    Dense,
    Difference,
    LayerNorm,
    Mode,
    Module,
    Pooler,
    Vectors,
    apply,
)

Pool = Callable[[Vectors, Batch], Vectors]
_NORM_EPS = 1e-5


def load_pool(pooler: Pooler, weights: Repository | None) -> Pool:
    """With no repository the weights are random.

    The function takes `[R, output_size]`, at the batch's `logit_rows`, and gives `[S, size]`.
    """
    modules = [_loaded(module, weights) for module in pooler.modules]

    def pool(rows: Vectors, batch: Batch) -> Vectors:
        bounds = np.searchsorted(batch.logit_rows, batch.query_start)
        positions = batch.positions[batch.logit_rows]
        with np.errstate(all="ignore"):  # The caller fails an input whose result is not finite.
            x = np.hstack([_pooled(mode, rows, bounds, positions) for mode in pooler.modes])
            for module in modules:
                x = module(x)
        return x

    return pool


def _pooled(
    mode: Mode, rows: Vectors, bounds: NDArray[np.intp], positions: NDArray[np.int32]
) -> Vectors:
    if mode in ("cls", "lasttoken"):
        return rows[bounds[:-1] if mode == "cls" else bounds[1:] - 1]
    pooled = np.empty((len(bounds) - 1, rows.shape[1]), np.float32)
    # This loop is several times as fast as `np.add.reduceat`.
    for index, (start, end) in enumerate(pairwise(bounds.tolist())):
        own = rows[start:end]
        if mode == "max":
            pooled[index] = own.max(0)
        elif mode == "weightedmean":
            pooled[index] = np.average(own, 0, positions[start:end] + 1)
        else:
            pooled[index] = own.sum(0) / (len(own) if mode == "mean" else len(own) ** 0.5)
    return pooled


def _loaded(module: Module, repository: Repository | None) -> Callable[[Vectors], Vectors]:
    match module:
        case Dense():
            return _dense(module, ModuleWeights(repository, module.folder))
        case LayerNorm():
            weights = ModuleWeights(repository, module.folder)
            weight, bias = (weights.take(f"norm.{n}", module.width) for n in ("weight", "bias"))
            return lambda x: _standardized(x) * weight + bias
        case Difference():
            return lambda x: x[:, 1:] - x[:, :1]
        case _:
            return partial(apply, module)


def _dense(dense: Dense, weights: ModuleWeights) -> Callable[[Vectors], Vectors]:
    shape = dense.outputs, dense.inputs
    matrix = weights.take("linear.weight", *shape)
    bias = weights.take("linear.bias", dense.outputs) if dense.bias else np.float32(0)
    resized = dense.residual and dense.inputs != dense.outputs
    shortcut = weights.take("residual.weight", *shape) if resized else None

    def run(x: Vectors) -> Vectors:
        y = apply(dense.activation, _product(x, matrix) + bias)
        if dense.residual:
            y += x if shortcut is None else _product(x, shortcut)
        return y

    return run


def _product(x: Vectors, matrix: Vectors) -> Vectors:
    # Not BLAS, whose threads would go on spinning on the cores that the next step needs.
    product: Vectors = np.einsum("si,oi->so", x, matrix)
    return product


def _standardized(x: Vectors) -> Vectors:
    centered: Vectors = x - x.mean(-1, keepdims=True)
    centered /= np.sqrt(x.var(-1, keepdims=True) + _NORM_EPS)
    return centered
