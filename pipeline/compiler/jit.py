"""`jit`: one graph for each set of input shapes, with donation."""

import contextlib
import operator
import random
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipeline.compiler import cuda_graph, flops
from pipeline.compiler.flat_tree import Field, FlatTree, describe, key_order, state_leaves
from pipeline.compiler.unread import WasRead
from pipeline.core import collector, modes, precision, rng, unfreezing
from pipeline.core.binding import weight_aliases
from pipeline.core.state import TrainState
from pipeline.core.steps import eval_step, in_place_form
from pipeline.core.task import Batch
from pipeline.core.update import Metrics

if TYPE_CHECKING:
    from pipeline.compiler.tracing import Backend

NO_COMPILER = "no C++ compiler was found (install g++, or name one in CXX)"

_Runner = Callable[[list[Tensor], list[Tensor]], Sequence[Tensor]]
_Graph = Callable[[TrainState, list[Tensor], FlatTree, Any], Any]
"""(state, its tensors, the flat arguments, the positional arguments) -> the step's result."""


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
        fn: The step.
        donate: The state passed in is consumed. `train_step` and the steps of `make_step` reuse its memory.
        compile: If false, only donation applies.
        backend: "inductor"; "fx", which runs the traced graph as it is; or (graph, inputs) -> callable.
        max_graphs: Shapes beyond this many run uncompiled.
        cuda_graphs: Replays a step that reuses its state's memory on one GPU as a CUDA graph.
    """
    if donate and fn is eval_step:
        raise ValueError("eval_step returns no state, so it cannot consume one. Leave out donate=True.")
    if compile and isinstance(backend, str):
        with collector.relaxed():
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
        self._in_place = in_place_form(fn)
        self._graphs: dict[Hashable, _Graph] = {}
        self._read_fields: set[Field] = set()
        self._harmless: set[str] = set()
        self._traced_for: list[Any] = []  # A graph may call back into these, as into a torch optimizer.
        self._state_kinds: dict[Hashable, int] = {}
        self._last_state: tuple[tuple[Any, ...], int] = ((), -1)
        self._pool = object()
        self._warned_of_shapes = False
        self.fallback: str | None = None
        """Why the step runs uncompiled, if compiling was asked for and failed."""
        self.graph_flops: int | None = None
        """The arithmetic of the graph that served the last call, if one did."""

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
        if (
            state.settings.progress is not None
        ):  # The enclosing step still needs the state that it began with.
            return self._fn(state, *args, **kwargs)
        if self._fn is eval_step and isinstance(kwargs.get("index"), int):
            kwargs["index"] = torch.tensor(kwargs["index"], device="cpu")  # One graph serves every index.
        if self._in_place:
            result = self._train(self._in_place, state, *args, **kwargs)
        else:
            result = self._run(self._fn, state, args, kwargs)
        if self._donate:
            state.mark_consumed()
        return result

    @contextlib.contextmanager
    def watching(self, state: TrainState) -> Iterator[None]:
        """Wraps code that runs between steps, such as a hook.

        The graphs hold the Python values that they were traced with. If the code changes one that the
        step can reach, the step warns and runs uncompiled from then on.
        """
        if not self.compiles:
            yield
            return
        from pipeline.compiler.python_state import PythonState

        before = PythonState(roots_of(self._fn, state))
        yield
        changed = before.differences(PythonState(roots_of(self._fn, state))) + before.overwritten()
        # The graphs take their weights from the state, which may share its tensors with the module.
        weights = {f"model.{name}" for name in weight_aliases(state.task.model)}
        if path := next(
            (path for path in changed if path not in self._harmless and path not in weights), None
        ):
            self.fallback = f"{path} was changed between steps, and a graph would keep its old value"
            warnings.warn(f"The step runs uncompiled: {self.fallback}.", stacklevel=3)

    def _train(self, fn: Callable[..., Any], state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        owned = state if self._donate else state.clone()
        metrics = self._run(fn, owned, (batch,), {})
        return owned.replace(step=state.step + 1), metrics

    def _run(self, fn: Callable[..., Any], state: TrainState, args: Any, kwargs: Any) -> Any:
        self.graph_flops = None
        if not self.compiles or modes.is_tracing() or modes.is_transformed():
            return fn(state, *args, **kwargs)
        state_tensors, inputs = state_leaves(state), FlatTree((args, kwargs))
        with precision.without_callers_autocast(state.device):
            try:
                graph, failure = self._graph_for(fn, state, state_tensors, inputs), None
            except Exception as error:
                graph, failure = None, _explain(error)
            if graph:
                return graph(state, state_tensors, inputs, args)
        cuda_graph.release_memory(self._pool)
        # A fault in the step itself is raised here, with its own traceback.
        result = fn(state, *args, **kwargs)
        if failure:
            self.fallback = failure
            warnings.warn(f"The step runs uncompiled: {failure}.", stacklevel=4)
        elif not self._warned_of_shapes:
            self._warned_of_shapes = True
            message = f"Batches come in over {self._max_graphs} shapes; new ones run uncompiled."
            warnings.warn(f"{message} Pad them to a few sizes.", stacklevel=4)
        return result

    def _graph_for(
        self, fn: Callable[..., Any], state: TrainState, tensors: list[Tensor], inputs: FlatTree
    ) -> _Graph | None:
        """The graph for these inputs, compiled if it is new. None if there are too many.

        Strings and other objects are hidden from the trace, so that one graph serves all their values.
        If the step turns out to read some, it is traced again with those, and they select the graph.
        """
        stage = unfreezing.stage_at(state.settings.stages, state.step)
        kind = self._state_kind(state, tensors), stage and stage.until
        while True:
            unread = inputs.unread(self._read_fields)
            key = kind, inputs.signature(unread)
            graph = self._graphs.get(key)
            if graph or len(self._graphs) >= self._max_graphs:
                return graph
            reads: set[int] = set()
            try:
                with state.seeded("compile"), _python_random_kept(), collector.relaxed():
                    self._graphs[key] = self._compile(fn, state, inputs, unread, reads)
                return self._graphs[key]
            except Exception as error:
                # Functions written in C refuse a stand-in without touching it.
                reads = reads or (unread if isinstance(error, TypeError | ValueError) else reads)
                if not reads:
                    raise
            fields = inputs.fields()
            self._read_fields.update(fields[place] for place in reads)

    def _state_kind(self, state: TrainState, tensors: list[Tensor]) -> int:
        """A number for the state's structure and shapes. A donated state is recognised by its tensors."""
        parts = (state.task, state.optimizer, state.settings, *tensors[1:])
        last_parts, kind = self._last_state
        if len(parts) != len(last_parts) or not all(map(operator.is_, parts, last_parts)):
            names = tuple(state.params), tuple(state.buffers), tuple(state.ema), tuple(state.frozen)
            signature = *parts[:3], names, key_order(state.opt_state), tuple(map(describe, tensors))
            kind = self._state_kinds.setdefault(signature, len(self._state_kinds))
            if self._donate and self._in_place:
                self._last_state = parts, kind
        return kind

    def _compile(
        self, fn: Callable[..., Any], state: TrainState, inputs: FlatTree, unread: set[int], reads: set[int]
    ) -> _Graph:
        from pipeline.compiler import seeds, tracing

        assert self._backend is not None
        cuda_graph.release_memory(self._pool)  # Autotuning needs memory too.
        state_tree = FlatTree(state)
        split, outputs = len(state_tree.tensors), []

        def flat_fn(*tensors: Tensor) -> list[Tensor]:
            args, kwargs = inputs.with_stand_ins(tensors[split:], unread, reads)
            result = FlatTree(fn(state_tree.rebuild(tensors[:split]), *args, **kwargs))
            if reads:
                raise WasRead
            result.signature()  # Refuses outputs that hide tensors in other objects.
            results = result.tensors
            outputs.append(result.without_values())
            return results

        examples = [tensor.detach() for tensor in (*state_tree.tensors, *inputs.tensors)]
        replays = self._cuda_graphs and self._donate and self._in_place and _on_one_gpu(state, inputs.tensors)
        if replays:  # A replay would not see a new value on the host.
            examples[0] = examples[0].to(state.device)
        first_buffer = 2 + len(state.params)
        around = tracing.Surroundings(
            roots=roots_of(self._fn, state),
            harmless=self._harmless,
            frozen=range(split - len(state.frozen), split),
            buffers=range(first_buffer, first_buffer + len(state.buffers)),
            step=int(state.step) if state.settings.stages else None,
        )
        graph = tracing.trace(flat_fn, examples, around)
        seed_parts, rebuild = seeds.seed_parts(graph.meta.pop("streams")), outputs[0].rebuild
        arithmetic = flops.of_graph(graph)
        run = (
            self._replaying_runner(graph, examples)
            if replays
            else _plain_runner(self._backend(graph, examples))
        )

        self._traced_for.append((state.optimizer, state.settings))

        def call(state: TrainState, state_tensors: list[Tensor], inputs: FlatTree, args: Any) -> Any:
            self.graph_flops = arithmetic
            if seed_parts is None:
                seeded = state.seeded("train")
            else:
                seeded = rng.stream(
                    state.device, *seeds.evaluate(seed_parts, state_tensors + inputs.tensors, args)
                )
            with seeded, torch.no_grad():
                return rebuild(run(state_tensors, inputs.tensors), inputs)

        return call

    def _replaying_runner(self, graph: torch.fx.GraphModule, examples: list[Tensor]) -> _Runner:
        """Runs a graph whose `state.step` is on the GPU, as a CUDA graph if it can be one."""
        assert self._backend is not None
        step_used, rng_used = (bool(node.users) for node in graph.graph.find_nodes(op="placeholder")[:2])
        capturable = not rng_used and cuda_graph.can_capture(graph)
        compiled, (step, seed) = self._backend(graph, examples), examples[:2]
        if not capturable:
            return lambda state, batch: compiled(torch.full_like(step, int(state[0])), *state[1:], *batch)
        if not step_used:
            replay = cuda_graph.Replayer(lambda *tensors: compiled(step, seed, *tensors), self._pool)
            return lambda state, batch: replay(state[2:], batch)
        # The step number travels with the batch, which is copied in before each replay.
        replay = cuda_graph.Replayer(lambda *tensors: compiled(tensors[-1], seed, *tensors[:-1]), self._pool)
        return lambda state, batch: replay(state[2:], [*batch, torch.full_like(step, int(state[0]))])


def _plain_runner(compiled: Callable[..., Sequence[Tensor]]) -> _Runner:
    return lambda state, batch: compiled(*state, *batch)


def roots_of(fn: Callable[..., Any], state: TrainState) -> dict[str, Any]:
    """Where the user's code, and so any Python state of a step, is reached from."""
    task = state.task
    functions = {name: getattr(task, name) for name in ("loss_fn", "count_fn", "eval_fn", "empty_fn")}
    recurrence = vars(task.recurrence) if task.recurrence else {}
    schedules = {name: getattr(state.optimizer, name) for name in ("lr", "schedule", "decay_schedule")}
    return {
        "model": task.model,
        "step": fn._fn if isinstance(fn, Jitted) else fn,
        **functions,
        **recurrence,
        **schedules,
    }


def _on_one_gpu(state: TrainState, batch: list[Tensor]) -> bool:
    alone = state.settings.parallel.size == 1 and state.device.type == "cuda"
    return alone and all(tensor.is_cuda and _is_dense(tensor) for tensor in batch)


def _is_dense(tensor: Tensor) -> bool:
    return all(stride > 0 for stride in tensor.stride())


@contextlib.contextmanager
def _python_random_kept() -> Iterator[None]:
    """The compiler draws names from `random`, which would shift the program's own draws."""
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
