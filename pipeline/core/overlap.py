"""Sums whole gradients over the processes a bucket at a time, while the backward pass goes on."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pipeline.core import parallel

_SMALLEST_BUCKET, _LARGEST_BUCKET = 2**20, 25 * 2**20


class GradientSum:
    """Every process sends the same buckets in the same order, whichever weights its loss has used."""

    def __init__(self, leaves: Mapping[str, Tensor]) -> None:
        names = list(leaves)[::-1]  # The backward pass finishes the last layers first.
        quarter = sum(leaf.numel() * leaf.itemsize for leaf in leaves.values()) // 4
        limit = min(max(quarter, _SMALLEST_BUCKET), _LARGEST_BUCKET)
        buckets = parallel.buckets([leaves[name] for name in names], limit)
        self._leaves = leaves
        self._buckets = [[names[n] for n in bucket] for bucket in sorted(buckets, key=max)]
        self._started: list[parallel.Pending] = []
        self._unfinished: set[str] = set()
        self._functions_left = 0
        self._hooks: list[Any] = []
        self._outermost_pass = -1

    def overlap(self, objective: Tensor) -> None:
        """Call this just before the update's last backward pass, which is that of `objective`."""
        if len(self._buckets) < 2:
            return
        name_of = {id(leaf): name for name, leaf in self._leaves.items()}
        self._hooks.append(objective.register_hook(self._begin))
        for node in graph_nodes(objective):
            # The backward pass of an autograd Function may run collectives of its own, or add to a gradient
            # that looked finished, as a reentrant checkpoint does. So nothing is sent before they end.
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                self._functions_left += 1
                self._hooks.append(node.register_hook(self._function_done))  # type: ignore[attr-defined]
            elif name := name_of.get(id(getattr(node, "variable", None))):
                self._unfinished.add(name)
                done = functools.partial(self._gradient_done, name)
                self._hooks.append(self._leaves[name].register_post_accumulate_grad_hook(done))

    def finish(self, more: Sequence[Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The summed gradients, and the sums of `more`, which travel with the last bucket."""
        for hook in self._hooks:
            hook.remove()
        while len(self._started) < len(self._buckets) - 1:
            self._start_next()
        names = [name for bucket in self._buckets for name in bucket]
        last = [self._take(name) for name in self._buckets[-1]] if self._buckets else []
        final = parallel.sum_all([*last, *more])
        sums = [*(tensor for wait in self._started for tensor in wait()), *final]
        by_name = dict(zip(names, sums, strict=False))
        return {name: by_name[name] for name in self._leaves}, sums[len(names) :]

    def _begin(self, _: Tensor) -> None:
        self._outermost_pass = torch._C._current_graph_task_id()

    def _function_done(self, *_: Any) -> None:
        self._functions_left -= 1

    def _gradient_done(self, name: str, _: Tensor) -> None:
        if torch._C._current_graph_task_id() == self._outermost_pass:
            self._unfinished.discard(name)
        while not self._functions_left and len(self._started) < len(self._buckets) - 1:
            if not self._unfinished.isdisjoint(self._buckets[len(self._started)]):
                break
            self._start_next()

    def _start_next(self) -> None:
        grads = [self._take(name) for name in self._buckets[len(self._started)]]
        self._started.append(parallel.start(grads, "all_reduce"))

    def _take(self, name: str) -> Tensor:
        leaf = self._leaves[name]
        grad, leaf.grad = gradient_of(leaf), None
        return grad


def gradient_of(leaf: Tensor) -> Tensor:
    grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return grad.to_dense() if grad.is_sparse else grad


def graph_nodes(objective: Tensor) -> Iterator[Any]:
    pending, seen = [objective.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            yield node
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
