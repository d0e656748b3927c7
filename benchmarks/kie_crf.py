"""The CRF's loss and decoding against pytorch-crf, which loops over positions in Python.

pip install pytorch-crf
python -m benchmarks.kie_crf [--documents=4 --length=1000 --entities=4 --device=cpu]
"""

from collections.abc import Callable

import torch
from absl import app, flags
from torch import Tensor

from benchmarks.timing import compare, describe
from pipeline.nn.crf import CRF

DOCUMENTS = flags.DEFINE_integer("documents", 4, "In a batch.")
LENGTH = flags.DEFINE_integer("length", 1000, "Characters in each.")
ENTITIES = flags.DEFINE_integer("entities", 4, "There are twice as many tags, and O.")
DEVICE = flags.DEFINE_string("device", "cpu", "Where to run.")
ROUNDS = flags.DEFINE_integer("rounds", 21, "Timed rounds.")


def main(_: list[str]) -> None:
    try:
        import torchcrf
    except ImportError:
        raise SystemExit("This benchmark compares with pytorch-crf: pip install pytorch-crf") from None

    torch.manual_seed(0)
    device, count = torch.device(DEVICE.value), 2 * ENTITIES.value + 1
    ours, theirs = CRF(count).to(device), torchcrf.CRF(count, batch_first=True).to(device)
    theirs.transitions, theirs.start_transitions, theirs.end_transitions = ours.parameters()
    emissions = torch.randn(DOCUMENTS.value, LENGTH.value, count, device=device, requires_grad=True)
    tags = torch.randint(count, emissions.shape[:2], device=device)
    mask = torch.ones_like(tags, dtype=torch.bool)

    def with_grads(loss_fn: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return lambda: torch.autograd.grad(loss_fn(), [emissions, *ours.parameters()])[0].cpu()

    losses = {
        "pytorch-crf, loss and gradients": with_grads(lambda: -theirs(emissions, tags, mask)),
        "ours": with_grads(lambda: ours(emissions, tags, mask).sum()),
    }
    decodings = {
        "pytorch-crf, Viterbi": torch.no_grad()(lambda: theirs.decode(emissions, mask)),
        "ours": lambda: ours.decode(emissions, mask)[0].tolist(),
    }
    their_grads, our_grads = (route() for route in losses.values())
    their_paths, our_paths = (torch.tensor(route()) for route in decodings.values())
    print(f"{describe(device)}; {DOCUMENTS.value} x {LENGTH.value} characters, {count} tags")
    print(f"Gradients differ by at most {(their_grads - our_grads).abs().max():.1e}; ", end="")
    print(f"{int((their_paths != our_paths).sum())} decoded tags differ.")
    compare(losses, ROUNDS.value)
    compare(decodings, ROUNDS.value)


if __name__ == "__main__":
    app.run(main)
