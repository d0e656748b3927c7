import jax
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState

import pipeline
from tests.helpers import assert_same, classify, mlp


def variables_of(model):
    return pipeline.to_flax(pipeline.init_state(pipeline.Task(model, classify), pipeline.optim.sgd(0.1)))


@pytest.mark.parametrize("kind", ["variables", "params", "train state", "bf16"])
def test_flax_msgpack_files_load(kind, tmp_path):
    source, model = (mlp(batchnorm=kind == "variables", seed=seed) for seed in (1, 2))
    variables = variables_of(source.bfloat16().float())
    saved = {
        "variables": variables,
        "params": variables["params"],
        "train state": TrainState.create(apply_fn=None, params=variables["params"], tx=optax.adam(0.1)),
        "bf16": jax.tree.map(lambda array: array.astype("bfloat16"), variables),
    }
    (path := tmp_path / "checkpoint_7").write_bytes(serialization.to_bytes(saved[kind]))
    pipeline.load_weights(model, path)
    assert_same(dict(model.state_dict()), dict(source.state_dict()))


def test_a_cut_msgpack_file_is_refused(tmp_path):
    (path := tmp_path / "cut.msgpack").write_bytes(serialization.to_bytes(variables_of(mlp()))[:-9])
    with pytest.raises(pipeline.InputError, match=r"cut\.msgpack is damaged"):
        pipeline.load_weights(mlp(), path)
