"""Lends sharded weights to a model, as tensors that gather their block when an operator needs them."""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline.core import block_exchange, deferred, modes
from pipeline.core.blocks import Blocks
from pipeline.core.deferred import Deferred
from pipeline.core.errors import InputError
from pipeline.core.sharded import Sharded
from pipeline.core.state import TrainState

Lend = Callable[[dict[str, Tensor]], dict[str, Tensor]]
_KEPT_BLOCKS = 2


@dataclass(eq=False)
class _Table:
    """Sharded weights that every process serves, in the order of their blocks."""

    weights: dict[str, Sharded]
    blocks: dict[int, list[str]]
    trained: list[str]
    grads: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    """By block, the whole gradients that have not been sent yet."""

    def __post_init__(self) -> None:
        self.block_of = {name: block for block, names in self.blocks.items() for name in names}
        self.place_of = {name: place for place, name in enumerate(self.weights)}
        self.name_of = {id(weight.share): name for name, weight in self.weights.items()}
        self.trained_in = collections.Counter(self.block_of[name] for name in self.trained)

    def part(self, names: Collection[str]) -> tuple[list[Tensor], list[int]]:
        return [self.weights[name].share for name in names], [len(self.weights[name]) for name in names]


class Lent(Deferred):
    """One weight, as the model sees it."""

    constant = True
    _get: Callable[[], Tensor]
    _name: str

    def __new__(cls, like: Tensor, name: str, get: Callable[[], Tensor]) -> "Lent":
        self = cls._blank(like.shape, like.dtype, like.device)
        self._name, self._get = name, get
        return self

    def fetch(self) -> Tensor:
        return self._get()

    def writable(self, func: Any) -> NoReturn:
        raise InputError(
            f"The model overwrites {self._name}, which is sharded, so the change would be lost. Make it in a "
            "hook or in a step of your own. A weight that needs no gradient can go in Task(mutable=[...])."
        )


class Lender:
    """This process's side of `block_exchange`: the tables that it serves, and the blocks that it holds."""

    def __init__(self) -> None:
        self.tables: list[_Table] = []
        self._token = torch.zeros(1, device="cpu")
        self._held: dict[tuple[_Table, int], dict[str, Tensor]] = {}

    def open(
        self, tensors: Mapping[str, Tensor], blocks: Blocks, use: str, trained: Collection[str]
    ) -> _Table:
        members = ([name for name in names if isinstance(tensors.get(name), Sharded)] for names in blocks)
        present = {block: names for block, names in enumerate(members) if names}
        weights: Any = {name: tensors[name] for names in present.values() for name in names}
        table = _Table(weights, present, [name for name in weights if name in trained])
        places = [table.place_of[name] for name in table.trained]
        self._run(block_exchange.open_table, *table.part(weights), [*table.block_of.values()], places, use)
        self.tables.append(table)
        return table

    def close(self, depth: int, reason: str, results: Sequence[Tensor] = ()) -> list[Tensor]:
        """Closes all tables but the first `depth`. Returns their gradients, and then copies of `results`."""
        closed, self.tables = self.tables[depth:], self.tables[:depth]
        self._held.clear()
        served = [share for table in closed for share in table.part(table.weights)[0]]
        trained = [share for table in closed for share in table.part(table.trained)[0]]
        return self._run(block_exchange.close_tables, served, trained, list(results), len(closed), reason)

    def lend(self, weights: Mapping[str, Tensor], blocks: Blocks) -> dict[str, Tensor]:
        """`weights`, with a `Lent` for each sharded one. Those that nobody serves yet get a new table."""
        # One that is itself being differentiated stays as it is, and gathers on its own.
        sharded = {n: w for n, w in weights.items() if isinstance(w, Sharded) and not w.requires_grad}
        if unknown := {name: w for name, w in sharded.items() if not self._find(w.share)}:
            self.open(unknown, blocks, "a run of the model on other weights", ())
        found = {name: place for name, weight in sharded.items() if (place := self._find(weight.share))}
        lent = {n: Lent(weights[n], n, functools.partial(self._fetch, *place)) for n, place in found.items()}
        return {**weights, **lent}

    def take_grad(self, table: _Table, name: str, leaf: Tensor) -> None:
        """Takes a finished gradient from `leaf`, and sends its block's once it has them all."""
        assert leaf.grad is not None
        grad, leaf.grad = deferred.fetched(leaf.grad.detach().to_dense()), None
        block = table.block_of[name]
        grads = table.grads.setdefault(block, {})
        grads[name] = grads[name] + grad if name in grads else grad
        if len(grads) == table.trained_in[block]:
            self.send_grads(table, [block])

    def send_grads(self, table: _Table, blocks: Sequence[int]) -> None:
        for block in blocks:
            grads = table.grads.pop(block)
            places = [table.place_of[name] for name in grads]
            self._run(block_exchange.sum_block, list(grads.values()), places, self._from_end(table), block)

    def meet(self, reason: str) -> None:
        if self.tables and modes.is_tracing():
            raise modes.UntraceableError(f"it comes to {reason} while the model has the weights")
        if self.tables:
            self.close(len(self.tables), reason)

    def combine(self, tensors: Sequence[Tensor], collective: str) -> list[Tensor]:
        return self._run(block_exchange.combine, deferred.fetched([t.detach() for t in tensors]), collective)

    def whole(self, share: Tensor) -> Tensor | None:
        place = self._find(share)
        return self._fetch(*place) if place else None

    def _find(self, share: Tensor) -> tuple[_Table, str] | None:
        return next(
            ((t, t.name_of[id(share)]) for t in reversed(self.tables) if id(share) in t.name_of), None
        )

    def _fetch(self, table: _Table, name: str) -> Tensor:
        if table not in self.tables:
            raise InputError(
                f"The sharded weight {name} is needed after the call that it was lent to. Put that call and "
                "what follows from it, such as a backward pass, inside `with pipeline.evaluating(state)`."
            )
        block = table.block_of[name]
        wholes = self._held.pop((table, block), None)
        if wholes is None:
            if len(self._held) == _KEPT_BLOCKS:
                del self._held[next(iter(self._held))]
            names = table.blocks[block]
            gathered = self._run(
                block_exchange.gather_block, *table.part(names), self._from_end(table), block
            )
            wholes = dict(zip(names, gathered, strict=True))
        self._held[table, block] = wholes
        return wholes[name]

    def _from_end(self, table: _Table) -> int:
        """A graph may run inside tables that were not there when it was traced."""
        return self.tables.index(table) - len(self.tables)

    def _run(self, operator: Callable[..., list[Tensor]], *args: Any) -> list[Tensor]:
        with torch.no_grad(), torch._C._DisableAutocast():
            self._token, *results = operator(self._token, *args)
        return results


class Loan:
    """A stretch of code, entered by all processes, in which each serves a state's weights to the others."""

    def __init__(self, lender: Lender, state: TrainState, use: str, trained: Collection[str]) -> None:
        self._lender, self._use, self._depth = lender, use, len(lender.tables)
        self._blocks = state.settings.blocks
        self._table = lender.open(state.frozen | state.params, self._blocks, use, trained)
        if state.ema:
            lender.open(state.ema, self._blocks, use, ())

    def lend(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._lender.lend(weights, self._blocks)

    def collect_grads(self, leaves: Mapping[str, Tensor]) -> None:
        """Sums the gradients of the lent `leaves` over the processes, as backward passes finish them."""
        for name in self._table.trained:
            hook = functools.partial(self._lender.take_grad, self._table, name)
            leaves[name].register_post_accumulate_grad_hook(hook)

    def send_grads(self) -> None:
        """Sends the gradients of the blocks in which the last backward pass left some weight out."""
        self._lender.send_grads(self._table, sorted(self._table.grads, reverse=True))

    def end(self, result: Any = None) -> tuple[dict[str, Tensor], Any]:
        """The summed gradients, and `result` without lent tensors."""
        result, table = deferred.fetched(result), self._table
        leaves, structure = pytree.tree_flatten(result if modes.is_tracing() else None)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if any(tensor.requires_grad for tensor in tensors):
            raise modes.UntraceableError("it differentiates the sharded model outside compute_grads")
        outputs = iter(self._lender.close(self._depth, f"the end of {self._use}", tensors))
        like = table.weights
        grads = {name: Sharded(next(outputs), len(like[name]), like[name].group) for name in table.trained}
        if tensors:
            result = structure.unflatten([next(outputs) if isinstance(x, Tensor) else x for x in leaves])
        return dict(grads), result


@contextlib.contextmanager
def loan(state: TrainState, use: str, trained: Collection[str] = ()) -> Iterator[Loan]:
    """Every process must enter it, and call its `end`. `trained` names the weights that get gradients."""
    if modes.is_transformed():
        raise InputError("torch.func cannot transform a step on sharded weights. Switch shard_weights off.")
    tracer, lender = modes.tracer(), modes.lender() or Lender()
    assert isinstance(lender, Lender)
    with contextlib.ExitStack() as stack:
        # A GPU's backward pass would otherwise run on another thread, which does not see the lender.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if "torch._dynamo" in sys.modules:  # A part under torch.compile would have the fetching compiled too.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if tracer:
            tracer.lender = lender
        else:
            stack.callback(modes.LENDER.reset, modes.LENDER.set(lender))
        try:
            yield Loan(lender, state, use, trained)
        except BaseException as error:
            lender.tables = []
            if not tracer:
                block_exchange.fail() if isinstance(error, Exception) else block_exchange.reset()
            raise


def with_weights(state: TrainState, fn: Callable[[Lend], Any]) -> Any:
    """`fn(lend)`, where `lend` prepares the state's weights for the model. Any open loan serves for it."""
    lender = modes.lender()
    if not state.settings.parallel.weights_sharded:
        return fn(lambda weights: weights)
    if isinstance(lender, Lender) and lender.tables:
        return deferred.fetched(fn(lambda weights: lender.lend(weights, state.settings.blocks)))
    with loan(state, "a run of the model") as own:
        return own.end(fn(own.lend))[1]
