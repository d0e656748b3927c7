"""PICK-pytorch's checkpoints, which are recognised only to say why they cannot be used."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pipeline.core.errors import InputError


def convert_weights(tensors: dict[str, Tensor], saved: Mapping[str, Any], config: Any) -> None:
    if {"word_emb.weight", "graph.gl_layer.learn_w", "decoder.crf_layer.transitions"} <= tensors.keys():
        raise InputError(
            "This is a checkpoint of PICK-pytorch, and those cannot be used. The file lacks the lists of "
            "characters and entities that its rows stand for. Its weights also depend on faults that are "
            "corrected here: mis-scaled box relations, crops between the wrong corners, BGR pixels with "
            "RGB's constants, and padding boxes in the graph. Leave config.init_from out and train on the "
            "same data, whose layout is read as it is."
        )
