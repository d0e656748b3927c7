"""What `full` adds to train as GLIP does."""

import numpy as np
import pytest
import torch

import pipeline
from pipeline import optim
from pipeline.configs.grounding import get_config
from pipeline.core.parallel import DataParallel
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.training import sampled_parts
from pipeline.tasks.grounding.backbone import FeaturePyramid
from pipeline.tasks.grounding.views import FILL
from tests.helpers import assert_close
from tests.tasks.grounding.harness import batch_of, build, examples_of, tiny_config
from tests.tasks.grounding.writers import edit_json, write_images

SWIN = {
    "model.backbone": get_config("full").model.backbone,
    "model.backbone_options": (("embed_dim", 8), ("depths", (2, 1, 1, 1)), ("num_heads", (1, 1, 1, 1))),
    "model.glip_arithmetic": True,
}


def test_all_parts_of_an_update_take_one_canvas_on_all_processes(coco):
    write_images(coco / "train", ["b.png"], size=(48, 64))
    edit_json(coco / "train/_annotations.coco.json", lambda d: d["images"][1].update(width=48, height=64))
    settings = {"data.batch_size": 4, "train.accum_steps": 2}
    task, config = build(coco, **settings), tiny_config(coco, **settings)
    assert len(set(task.sizes)) == 2
    ranks = [sampled_parts(task, Feed.of(config, DataParallel(rank, 2)), range(3)) for rank in range(2)]
    for first, second in zip(*ranks, strict=True):
        assert len({part["images"].shape for part in first + second}) == 1


def test_activation_checkpointing_changes_no_gradient(coco):
    grads = []
    for recomputes in (False, True):
        rates = {"model.dropout": 0.2, "model.drop_path": 0.5, "model.drop_block": 0.3}
        task = build(
            coco, **SWIN, **rates, model__deformable=True, model__activation_checkpointing=recomputes
        )
        calls = []
        task.model.blocks[0].dynamic.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        batch = batch_of(task, examples_of(task, "train"))
        grads.append(pipeline.compute_grads(pipeline.init_state(task, optim.sgd(0.1)), batch)[0])
        assert len(calls) == 1 + recomputes
    assert_close(*grads)


@pytest.mark.slow
def test_glips_arithmetic_is_traced_whole(coco):
    rates = {"model.dropout": 0.2, "model.drop_path": 0.5, "model.drop_block": 0.3}
    task = build(coco, **SWIN, **rates, model__deformable=True, model__activation_checkpointing=True)
    state, batch = pipeline.init_state(task, optim.sgd(0.1)), batch_of(task, examples_of(task, "train"))
    step = pipeline.jit(pipeline.train_step, backend="fx")
    assert_close(step(state, batch)[0].params, pipeline.train_step(state, batch)[0].params, atol=1e-5)
    assert step.num_graphs == 1


def test_the_padding_around_a_shifted_image_is_marked(coco):
    task = build(coco, **SWIN, data__min_zoom=0.6, data__max_zoom=1.6)
    for image in task.collate_fn(examples_of(task, "train") + examples_of(task, "train")[:1])["images"]:
        assert torch.equal(image[..., 3] == 0, (image[..., :3] == torch.tensor(FILL)).all(-1))


def test_drop_block_zeroes_squares_at_its_rate_and_keeps_the_mean():
    torch.manual_seed(0)
    pyramid, seen = FeaturePyramid([1, 1], 2, levels=2, drop_block=0.3), []
    pyramid.output[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    maps = [torch.ones(8, 1, 64, 64), torch.ones(8, 1, 32, 32)]
    pyramid.train()(maps), pyramid.eval()(maps)
    dropped, whole = seen
    assert float((dropped == 0).float().mean()) == pytest.approx(1 - (1 - 0.3 / 9) ** 9, abs=0.02)
    assert_close(dropped.mean((2, 3)), whole.mean((2, 3)), atol=1e-5)


def test_unshuffled_training_prompts_are_those_of_evaluation(coco):
    task = build(coco, data__shuffle_classes=False)
    [asked] = task.splits["val"][0].questions
    np.random.seed(0)
    assert {task.splits["train"][index % 3].prompt.text for index in range(12)} == {asked.text}
