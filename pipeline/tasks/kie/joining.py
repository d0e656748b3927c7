"""From tagged spans and the links between boxes to entities."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.tasks.kie.documents import Document, Span

_LEAST_PROBABILITY = 0.5


class Chain(NamedTuple):
    spans: list[Span]
    """Of one label, each within one box, in the order in which they are read."""
    probability: float
    """Of its weakest link."""


def join(
    spans: Sequence[Span], links: np.ndarray, chances: np.ndarray, document: Document, labels: Sequence[str]
) -> list[Chain]:
    """The entities, in the reading order of their first spans.

    Args:
        spans: In order. One that crosses boxes is divided, as the links decide what belongs together.
        links: [from, to], the probability that an entity of one box goes on in another.
        chances: [chars, labels], the probability of each label. Linked spans take their likeliest one.
    """
    in_box: dict[int, list[Span]] = defaultdict(list)
    starts = document.starts.tolist()
    for span in spans:
        for box, start, stop in document.pieces(span):
            in_box[box].append(Span(span.entity, starts[box] + start, starts[box] + stop - 1))
    chains = {span: Chain([span], 1.0) for own in in_box.values() for span in own}
    likely = np.argwhere(links > _LEAST_PROBABILITY).tolist()
    for source, target in sorted(likely, key=lambda pair: -links[*pair]):
        pairs = [
            (chains[one], chains[other])
            for one in reversed(in_box[source])
            for other in in_box[target]
            if chains[one].spans[-1] == one
            and chains[other].spans[0] == other
            and chains[one] != chains[other]
        ]
        if pairs:
            # Where a box holds several spans, those that agree on the label are the ones meant.
            head, tail = max(pairs, key=lambda pair: pair[0].spans[-1].entity == pair[1].spans[0].entity)
            weakest = min(head.probability, tail.probability, float(links[source, target]))
            chains |= dict.fromkeys(head.spans + tail.spans, Chain(head.spans + tail.spans, weakest))
    return [_in_one_label(chain, chances, labels) for span, chain in chains.items() if chain.spans[0] == span]


def _in_one_label(chain: Chain, chances: np.ndarray, labels: Sequence[str]) -> Chain:
    if len({span.entity for span in chain.spans}) == 1:
        return chain
    votes = np.sum([np.log(chances[first : last + 1].mean(0) + 1e-9) for _, first, last in chain.spans], 0)
    return chain._replace(spans=[span._replace(entity=labels[votes.argmax()]) for span in chain.spans])
