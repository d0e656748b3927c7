"""Every way of training that is measured. Each imports its library only in its own process."""

from dataclasses import dataclass
from functools import partial

from benchmarks.peers.pacing import Pacer
from benchmarks.peers.workloads import Workload


@dataclass(frozen=True)
class Route:
    title: str
    cache: str = ""
    """Routes that compile the same code share a compiler cache, and only the first of them starts cold."""


ROUTES = {
    "plain": Route("(a) plain eager loop"),
    "fused": Route("(a) with fused AdamW"),
    "expert": Route("(b) torch.compile, fused AdamW", cache="dynamo"),
    "lightning": Route("(c) Lightning, as (b)", cache="dynamo"),
    "accelerate": Route("(d) Accelerate, as (b)", cache="dynamo"),
    "jax": Route("(e) JAX, by as_jax_step"),
    "uncompiled": Route("purestep, uncompiled"),
    "compiled": Route("purestep, compiled", cache="purestep"),
}
OURS = ("uncompiled", "compiled")
TORCH_PEERS = ("fused", "expert", "lightning", "accelerate")


def train(name: str, workload: Workload, whole: bool, pacer: Pacer) -> None:
    """Trains until the pacer ends it: the bare step on ready batches, or with `whole` the whole loop."""
    if name in OURS:
        from benchmarks.peers import ours

        (ours.whole_loop if whole else ours.bare_step)(workload, name == "compiled", pacer)
    elif name == "jax":
        from benchmarks.peers import jax_peer

        jax_peer.run(workload, pacer)
    elif name == "lightning":
        from benchmarks.peers import lightning_peer, torch_peers

        torch_peers.run(lightning_peer.train, workload, whole, pacer)
    else:
        from benchmarks.peers import torch_peers

        plain = partial(torch_peers.pytorch, fused=name != "plain", compile=name == "expert")
        torch_peers.run(torch_peers.accelerate if name == "accelerate" else plain, workload, whole, pacer)


def step_of_the_loop(name: str, workload: Workload, pacer: Pacer) -> None:
    """Our bare step on the very batches that our whole loop takes."""
    from benchmarks.peers import ours

    ours.bare_step(workload, name == "compiled", pacer, repeats=False)
