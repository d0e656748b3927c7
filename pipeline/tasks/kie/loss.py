"""The losses of the CRF, of graph learning and of the links, each a mean over documents."""

from torch import Tensor

from pipeline.tasks.kie.batches import Batch
from pipeline.tasks.kie.links import link_loss
from pipeline.tasks.kie.model import PickModel


def loss_fn(model: PickModel, batch: Batch, *, graph_weight: float) -> dict[str, Tensor]:
    emissions, graph_loss, *links = model(batch)
    crf_loss = model.crf(emissions, batch["tags"], batch["mask"])
    terms = {"crf": crf_loss.mean(), "graph": graph_weight * graph_loss.mean()}
    return terms | {"links": link_loss(links[0], batch["links"]).mean()} if links else terms


def empty_fn(batch: Batch, *, outside: int) -> Tensor:
    """bool [docs]: True where no character has another tag than `outside`."""
    return ~((batch["tags"] != outside) & batch["mask"]).any(1)
