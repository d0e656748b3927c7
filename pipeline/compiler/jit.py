"""`jit`: one graph for each set of input shapes, with donation."""

import contextlib
import operator
import random
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipeline.compiler.cuda_graph import Replayer
from pipeline.compiler.flat_tree import FlatTree, describe, state_leaves
from pipeline.core import modes
from pipeline.core.state import TrainState
from pipeline.core.steps import Metrics, eval_step, train_in_place, train_step
from pipeline.core.task import Batch

if TYPE_CHECKING:
    from pipeline.compiler.tracing import Backend

NO_COMPILER = "no C++ compiler was found (install g++, or name one in CXX)"


def jit(
    fn: Callable[..., Any],
    *,
    donate: bool = False,
    compile: bool = True,
    backend: "str | Backend" = "inductor",
    max_graphs: int = 32,
    cuda_graphs: bool = True,
) -> "Jitted":
    """Compiles `train_step`, `eval_step` or a step of your own that takes the state first.

    As with `jax.jit`, the function is traced once for each set of shapes, and Python values are fixed
    at that time. A step that cannot be one graph gives one warning and runs uncompiled.

    Args:
        donate: The state passed in is consumed; `train_step` reuses its memory.
        compile: If false, only donation applies.
        backend: "inductor"; "fx", which runs the traced graph as it is; or (graph, inputs) -> callable.
        max_graphs: Shapes beyond this many run uncompiled.
        cuda_graphs: Replays a donating `train_step` on one GPU as a CUDA graph.
    """
    if donate and fn is eval_step:
        raise ValueError("eval_step returns no state, so it cannot consume one. Leave out donate=True.")
    if compile and isinstance(backend, str):
        from pipeline.compiler.tracing import BACKENDS

        if backend not in BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(BACKENDS)} or a function, not {backend!r}.")
        backend = BACKENDS[backend]
    return Jitted(fn, donate, backend if compile and callable(backend) else None, max_graphs, cuda_graphs)


class Jitted:
    """What `jit` returns. Call it as the function that it wraps."""

    def __init__(
        self,
        fn: Callable[..., Any],
        donate: bool,
        backend: "Backend | None",
        max_graphs: int,
        cuda_graphs: bool,
    ) -> None:
        self._fn, self._donate, self._backend = fn, donate, backend
        self._max_graphs, self._cuda_graphs = max_graphs, cuda_graphs
        self._graphs: dict[Hashable, Callable[[list[Tensor], list[Tensor]], Any]] = {}
        self._state_kinds: dict[Hashable, int] = {}
        self._last_state: tuple[tuple[Any, ...], int] = ((), -1)
        self._pool: Any = None
        self._warned_of_shapes = False
        self.fallback: str | None = None
        """Why the step runs uncompiled, if compiling was asked for and failed."""

    @property
    def compiles(self) -> bool:
        return self._backend is not None and not self.fallback

    @property
    def num_graphs(self) -> int:
        return len(self._graphs)

    def __call__(self, state: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(state, TrainState):
            raise TypeError(f"A jitted step takes a TrainState first, not a {type(state).__name__}.")
        state.require_live()
        if self._fn is train_step:
            result = self._train(state, *args, **kwargs)
        else:
            result = self._run(self._fn, state, args, kwargs)
        if self._donate:
            state.mark_consumed()
        return result

    def _train(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        # Only train_step is known not to read the old state again, so only it may overwrite that state.
        owned = state if self._donate else state.clone()
        metrics = self._run(train_in_place, owned, (batch,), {})
        return owned.replace(step=state.step + 1), metrics

    def _run(self, fn: Callable[..., Any], state: TrainState, args: Any, kwargs: Any) -> Any:
        if not self.compiles or modes.is_tracing() or modes.is_transformed():
            return fn(state, *args, **kwargs)
        state_tensors, inputs = state_leaves(state), FlatTree((args, kwargs))
        try:
            key = self._state_kind(state, state_tensors), inputs.signature()
            if key not in self._graphs and len(self._graphs) < self._max_graphs:
                with state.seeded("compile"), _python_random_kept():
                    self._graphs[key] = self._compile(fn, state, inputs)
        except Exception as error:
            failure = _explain(error)
        else:
            if key in self._graphs:
                with state.seeded("eval" if fn is eval_step else "train"), torch.no_grad():
                    return self._graphs[key](state_tensors, inputs.tensors)
            if not self._warned_of_shapes:
                self._warned_of_shapes = True
                message = f"Batches come in over {self._max_graphs} shapes; new ones run uncompiled."
                warnings.warn(f"{message} Pad them to a few sizes.", stacklevel=4)
            return fn(state, *args, **kwargs)
        result = fn(
            state, *args, **kwargs
        )  # A fault in the step itself is raised here, with its own traceback.
        self.fallback = failure
        warnings.warn(f"The step runs uncompiled: {failure}.", stacklevel=4)
        return result

    def _state_kind(self, state: TrainState, tensors: list[Tensor]) -> int:
        """A number for the state's structure and shapes. A donated state is recognised by its tensors."""
        parts = (state.task, state.optimizer, state.settings, *tensors[1:])
        last_parts, kind = self._last_state
        if len(parts) != len(last_parts) or not all(map(operator.is_, parts, last_parts)):
            names = tuple(state.params), tuple(state.buffers), tuple(state.ema), tuple(state.frozen)
            moments = tuple((key, tuple(value)) for key, value in state.opt_state.items() if key != "count")
            signature = *parts[:3], names, moments, tuple(map(describe, tensors))
            kind = self._state_kinds.setdefault(signature, len(self._state_kinds))
            if self._donate and self._fn is train_step:
                self._last_state = parts, kind
        return kind

    def _compile(
        self, fn: Callable[..., Any], state: TrainState, inputs: FlatTree
    ) -> Callable[[list[Tensor], list[Tensor]], Any]:
        from pipeline.compiler import tracing

        assert self._backend is not None
        state_tree = FlatTree(state)
        split, outputs = len(state_tree.tensors), []

        def flat_fn(*tensors: Tensor) -> list[Tensor]:
            args, kwargs = inputs.rebuild(tensors[split:])
            result = FlatTree(fn(state_tree.rebuild(tensors[:split]), *args, **kwargs))
            result.signature()  # Refuses outputs that hide tensors in other objects.
            results = result.tensors
            outputs.append(result.without_values())
            return results

        examples = [tensor.detach() for tensor in (*state_tree.tensors, *inputs.tensors)]
        graph = tracing.trace(flat_fn, examples)
        replayable = (
            self._cuda_graphs
            and self._donate
            and fn is train_in_place
            and state.settings.parallel.size == 1
            and all(tensor.is_cuda and _is_dense(tensor) for tensor in inputs.tensors)
            and state.device.type == "cuda"
            and tracing.stays_on_gpu(graph)
        )
        compiled, rebuild = self._backend(graph, examples), outputs[0].rebuild
        if not replayable:
            return lambda state_tensors, batch: rebuild(compiled(*state_tensors, *batch))
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        # `step` and `rng` are on the host and unused, and `step` is a new tensor each time.
        host = examples[:2]
        replay = Replayer(lambda *tensors: compiled(*host, *tensors), self._pool)
        return lambda state_tensors, batch: rebuild(replay(state_tensors[2:], batch))


def _is_dense(tensor: Tensor) -> bool:
    return all(stride > 0 for stride in tensor.stride())


@contextlib.contextmanager
def _python_random_kept() -> Iterator[None]:
    """The compiler draws names from `random`; a run must not depend on whether it compiled."""
    saved = random.getstate()
    try:
        yield
    finally:
        random.setstate(saved)


def _explain(error: Exception) -> str:
    if isinstance(error, modes.UntraceableError):
        return str(error)
    text = f"{type(error).__name__}: {error}"
    if "InvalidCxxCompiler" in text:
        return NO_COMPILER
    if any(
        mark in text for mark in ("DataDependent", "data-dependent", "DynamicOutputShape", "_local_scalar")
    ):
        return "it reads a tensor's value in Python, or a shape depends on the data"
    return text.strip().splitlines()[0][:200].rstrip(".")
