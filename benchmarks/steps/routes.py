"""Every step that is measured. Each imports its library only in its own process."""

from dataclasses import dataclass

from benchmarks.steps import ours, torch_peers
from benchmarks.steps.pacing import Pacer
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Route:
    title: str
    cache: str = ""
    """Routes that compile the same code share a compiler cache, and only the first of them starts cold."""
    against: str = "plain"
    """The route that its speed is compared with."""


ROUTES = {
    "plain": Route("Plain PyTorch"),
    "tuned": Route("torch.compile, fused AdamW", "dynamo"),
    "jax": Route("JAX, by as_jax_step"),
    "uncompiled": Route("purestep, uncompiled"),
    "compiled": Route("purestep, compiled", "purestep"),
    "unguarded": Route("The same without guards", "purestep", against="compiled"),
    "loop": Route("The same in the loop", "purestep", against="compiled"),
    "uncompiled_loop": Route("Uncompiled, in the loop", against="uncompiled"),
}


def train(name: str, workload: Workload, pacer: Pacer) -> None:
    """Trains until the pacer ends it."""
    if name in ("plain", "tuned"):
        torch_peers.run(workload, name == "tuned", pacer)
    elif name == "jax":
        from benchmarks.steps import jax_peer

        jax_peer.run(workload, pacer)
    else:
        overrides = {
            "compile": "on" if ROUTES[name].cache else "off",
            "guard.nonfinite": str(name != "unguarded"),
        }
        (ours.in_the_loop if name.endswith("loop") else ours.bare_step)(workload, overrides, pacer)
