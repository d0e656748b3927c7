"""Our own operators over time steps, as scans: recurrent layers and the CRF's likelihood."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pipeline.interop.jax.lowering.registry import rule
from pipeline.interop.jax.lowering.rules.common import pull_back


def _cell(kind: str, driven: Array, recurrent: Array, states: Sequence[Array]) -> list[Array]:
    """The next states, from the input's and the hidden state's projections."""
    if kind == "lstm":
        write, forget, candidate, read = jnp.split(driven + recurrent, 4, -1)
        memory = lax.logistic(forget) * states[1] + lax.logistic(write) * jnp.tanh(candidate)
        return [lax.logistic(read) * jnp.tanh(memory), memory]
    if kind == "gru":
        x, h = jnp.split(driven, 3, -1), jnp.split(recurrent, 3, -1)
        candidate = jnp.tanh(x[2] + lax.logistic(x[0] + h[0]) * h[2])
        return [candidate + lax.logistic(x[1] + h[1]) * (states[0] - candidate)]
    return [(jnp.tanh if kind == "rnn_tanh" else jax.nn.relu)(driven + recurrent)]


def _direction(
    kind: str, x: Array, states: list[Array], weights: list[Array], biased: bool, steps: Any, reverse: bool
) -> tuple[list[Array], Array]:
    from_input, from_hidden, *others = weights
    (input_bias, hidden_bias), projection = (others[:2], others[2:]) if biased else ([0, 0], others)

    def advance(states: list[Array], step: tuple[Array, Array]) -> tuple[list[Array], Array]:
        driven, time = step
        new = _cell(kind, driven, states[0] @ from_hidden.T + hidden_bias, states)
        new[0] = new[0] @ projection[0].T if projection else new[0]
        if steps is None:
            return new, new[0]
        kept = [jnp.where(time < steps, after, before) for after, before in zip(new, states, strict=True)]
        return kept, jnp.where(time < steps, new[0], 0)

    return lax.scan(advance, states, (x @ from_input.T + input_bias, jnp.arange(x.shape[0])), reverse=reverse)


def _layer(kind: str, inputs: Sequence[Array], biased: bool, steps: Array | None) -> list[Array]:
    split = 3 if kind == "lstm" else 2
    (x, *states), weights = inputs[:split], list(inputs[split:])
    count = len(weights) // len(states[0])
    ends, outputs = zip(
        *(
            _direction(
                kind, x, [s[way] for s in states], weights[way * count :][:count], biased, steps, way > 0
            )
            for way in range(len(states[0]))
        ),
        strict=True,
    )
    return [jnp.concatenate(outputs, -1), *map(jnp.stack, zip(*ends, strict=True))]


rule("purestep::recurrent_layer")(lambda *args: [*_layer(*args), jnp.zeros(1, jnp.uint8)])


@rule("purestep::recurrent_layer_backward")
def _layer_backward(kind: str, inputs: Any, biased: bool, steps: Any, ticket: Array, grads: Any) -> Any:
    return pull_back(lambda *inputs: _layer(kind, inputs, biased, steps), inputs, list(grads))


def _crf_loss(
    emissions: Array, transitions: Array, start: Array, end: Array, tags: Array, mask: Array
) -> Array:
    """One row's negative log likelihood. Each step's log sum leaves the scores at once, so that they stay
    small and float32 is enough."""
    emissions, tags = jnp.where(mask[:, None], emissions, 0), jnp.where(mask, tags, 0)

    def advance(scores: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        emission, before, tag, real = step
        new = jax.nn.logsumexp(scores[:, None] + transitions, 0) + emission
        shift = lax.stop_gradient(new.max())
        excess = shift - transitions[before, tag] - emission[tag]
        return jnp.where(real, new - shift, scores), jnp.where(real, excess, 0)

    first = start + emissions[0]
    scores, excesses = lax.scan(advance, first, (emissions[1:], tags[:-1], tags[1:], mask[1:]))
    return jax.nn.logsumexp(scores + end) + excesses.sum() - first[tags[0]] - end[tags[mask.sum() - 1]]


@rule("purestep::crf_loss_and_grads")
def _crf_loss_and_grads(*args: Array) -> list[Array]:
    each_row = jax.vmap(jax.value_and_grad(_crf_loss, (0, 1, 2, 3)), (0, None, None, None, 0, 0))
    losses, grads = each_row(*args)
    return [losses, *grads]
