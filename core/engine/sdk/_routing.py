"""The two ways to bring tokens to their experts and back."""

import torch
from torch import Tensor
from torch.nn import functional


class SparseRouting:
    """A row for each token and expert that it chose, sorted by expert. It syncs with the host."""

    def __init__(self, weights: Tensor, top_k: int) -> None:
        self._weights, chosen = weights.topk(top_k)
        experts, self._order = chosen.flatten().sort(stable=True)
        runs = experts.unique_consecutive(return_counts=True)
        self._experts, self._counts = torch.stack(runs).tolist()

    def rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._order // self._weights.shape[1])

    def linear(self, x: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
        return torch.cat(
            [
                functional.linear(rows, matrices[expert], None if bias is None else bias[expert])
                for expert, rows in zip(self._experts, x.split(self._counts), strict=True)
            ]
        )

    def combine(self, x: Tensor) -> Tensor:
        weights = self._weights.unsqueeze(2)
        rows = x.new_empty(x.shape).index_copy_(0, self._order, x).view(*weights.shape[:2], -1)
        # A token may have fewer than top_k experts. The others may overflow, and 0 * inf is NaN.
        return (rows.masked_fill_(weights == 0, 0) * weights).sum(1).to(x.dtype)


class DenseRouting:
    """A row for each expert and token, so that shapes are static and the host reads nothing."""

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights

    def rows(self, x: Tensor) -> Tensor:
        return x.repeat(self._weights.shape[1], 1)

    def linear(self, x: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
        product = torch.bmm(self._by_expert(x), matrices.transpose(1, 2))
        return (product if bias is None else product + bias.unsqueeze(1)).flatten(0, 1)

    def combine(self, x: Tensor) -> Tensor:
        weights, rows = self._weights, self._by_expert(x).transpose(0, 1)
        # Compared with tensors: XLA would make a Python number a float64.
        unchosen = (weights == torch.zeros_like(weights)).unsqueeze(2)
        rows = torch.where(unchosen, rows.new_zeros(1), rows)
        return torch.bmm(weights.to(x.dtype).unsqueeze(1), rows).squeeze(1)

    def _by_expert(self, x: Tensor) -> Tensor:
        tokens, experts = self._weights.shape
        return x.reshape(experts, tokens, x.shape[1])
