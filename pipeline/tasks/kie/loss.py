"""The CRF's loss and the graph-learning loss, each a mean over documents."""

from torch import Tensor

from pipeline.tasks.kie.batches import Batch
from pipeline.tasks.kie.model import PickModel


def loss_fn(model: PickModel, batch: Batch, *, graph_weight: float) -> dict[str, Tensor]:
    emissions, graph_loss = model(batch)
    crf_loss = model.crf(emissions, batch["tags"], batch["mask"])
    return {"crf": crf_loss.mean(), "graph": graph_weight * graph_loss.mean()}


def empty_fn(batch: Batch, *, outside: int) -> Tensor:
    """bool [docs]: True where no character has another tag than `outside`."""
    return ~((batch["tags"] != outside) & batch["mask"]).any(1)
