"""The model and its loss."""

import pytest
import torch

import pipeline
from pipeline import optim
from pipeline.compiler import tracing
from pipeline.core.task import Request
from pipeline.data.tokenizers import word_tokenizer
from pipeline.tasks.grounding.blocks import DyConv
from tests.helpers import assert_close, assert_same
from tests.runs import column, last_tensors, train
from tests.tasks.grounding.harness import batch_of, build, detect, examples_of, tiny_config
from tests.tasks.grounding.writers import CAPTION, SCENES, edit_json, write_coco, write_images


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    from transformers import BertConfig, BertModel

    folder, tokenizer = tmp_path_factory.mktemp("bert"), word_tokenizer([CAPTION, "."], wraps=True)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def gradients(task, batch):
    grads, aux = pipeline.compute_grads(pipeline.init_state(task, optim.sgd(0.1)), batch)
    return grads, aux["metrics"]


def turn_upright(root, name):
    """Makes the second training image, and no other, a portrait."""
    write_images(root / "train", [name], size=(48, 64))
    edit_json(root / "train/_annotations.coco.json", lambda d: d["images"][1].update(width=48, height=64))


@pytest.mark.parametrize("pretrained", [False, True])
def test_padded_tokens_and_phrases_change_nothing(mdetr, bert, pretrained):
    encoder = bert if pretrained else "scratch"
    task = build(mdetr, model__text_encoder=encoder, model__blocks=2, model__mlm_weight=1.0)
    examples = examples_of(task, "train")
    padded = task.collate_fn(examples, text_shape=(5, 20))
    assert padded["positive"].shape == (3, 6, 20)
    grads, metrics = gradients(task, task.collate_fn(examples))
    assert metrics["mlm"] > 0
    assert_close(gradients(task, padded), (grads, metrics), atol=1e-4, rtol=1e-3)


def test_images_without_boxes_train_the_tokens_alone(coco):
    task = build(coco)
    batch = batch_of(task, examples_of(task, "train")[2:] * 2)
    grads, metrics = gradients(task, batch)
    assert task.empty_fn(batch).all()
    assert metrics["token"] > metrics["box"] == metrics["centerness"] == 0
    assert all(grad.isfinite().all() for grad in grads.values())


def test_the_step_is_one_graph_for_each_canvas(coco, bert):
    turn_upright(coco, "b.png")
    everything = {"model__text_encoder": bert, "model__deformable": True, "model__mlm_weight": 0.5}
    task = build(coco, data__class_dropout=0.5, **everything)
    assert task.sizes == [1, 0, 1]
    step = pipeline.jit(pipeline.train_step, backend=tracing.BACKENDS["fx"])
    state = pipeline.init_state(task, optim.sgd(0.01))
    shapes = set()
    for pair in ([0, 2], [1, 1], [2, 0], [0, 1], [2, 2]):
        examples = [task.splits["train"][index] for index in pair]
        batch = task.bucket_fn(examples)
        shapes.add(tuple(tensor.shape for tensor in batch.values()))
        if pair != [1, 1]:  # Tracing the second canvas would show no more.
            metrics = step(state, batch)[1]
    assert (len(shapes), step.num_graphs, step.fallback) == (2, 1, None)
    assert_close(metrics, pipeline.train_step(state, task.collate_fn(examples))[1], atol=1e-4, rtol=1e-4)


def test_a_frozen_text_encoder_runs_once_for_a_prompt_and_changes_no_result(mdetr, bert):
    frozen, live = (build(mdetr, model__text_encoder=bert, model__freeze_text=on) for on in (True, False))
    calls = []
    frozen.model.text_encoder.register_forward_hook(lambda *_: calls.append(1))
    examples = examples_of(frozen, "train")
    first, again = batch_of(frozen, examples), batch_of(frozen, examples)
    assert_same(first, again)
    grads, metrics = gradients(frozen, first)
    assert len(calls) == 1
    assert not [name for name in grads if name.startswith("text_encoder")]
    assert_close(metrics, gradients(live, batch_of(live, examples))[1], atol=1e-5)


def test_the_backbones_first_stages_and_its_batchnorm_can_be_frozen(coco):
    task = build(coco, model__frozen_stride=4, model__freeze_batchnorm=True)
    state = pipeline.init_state(task, optim.sgd(0.1))
    trained = [name for name in state.params if name.startswith("backbone")]
    assert {name.split(".")[2] for name in trained} == {"layer2", "layer3"}
    assert all(state.params[name].ndim == 4 for name in trained)
    assert not state.buffers


def test_deformable_convolution_without_shifts_is_the_plain_one():
    torch.manual_seed(0)
    deformable, plain = DyConv(32, deformable=True), DyConv(32, deformable=False)
    plain.load_state_dict(deformable.state_dict(), strict=False)
    levels = [torch.randn(2, 32, *size) for size in ((6, 5), (3, 3), (2, 2))]
    assert not torch.allclose(deformable(levels)[0], plain(levels)[0], atol=0.01)
    with torch.no_grad():
        deformable.offsets.weight.zero_()
        deformable.offsets.bias.copy_(torch.tensor([0.0] * 18 + [30.0] * 9))
    assert_close(deformable(levels), plain(levels), atol=1e-4)


def test_detections_do_not_depend_on_the_batch(coco):
    turn_upright(coco, "b.png")
    task = build(coco, Request("eval", build(coco).assets, split="all"), model__score_threshold=0.0)
    examples = examples_of(task, "all")
    for example, together in zip(examples, detect(task, examples), strict=True):
        [alone] = detect(task, [example])
        assert len(alone.scores) > 10
        assert_close(together.take(slice(10)), alone.take(slice(10)), atol=1e-3)
        assert (alone.boxes <= torch.tensor(example.sample.size * 2) + 1e-3).all()


def test_a_class_list_of_1200_trains_and_is_scored(tmp_path):
    classes = (*(f"kind {n}" for n in range(1198)), "cat", "traffic_light")
    write_coco(tmp_path, SCENES, classes)
    task = build(tmp_path, model__score_threshold=0.0, model__candidates=5, model__max_detections=1000)
    batch = batch_of(task, examples_of(task, "train"), task.bucket_fn)
    assert batch["tokens"].shape == (3, 256)
    assert gradients(task, batch)[1]["loss"].isfinite()
    [example] = examples_of(task, "val")
    [found] = detect(task, [example])
    assert all(set(found.labels.tolist()) & set(prompt.labels.tolist()) for prompt in example.questions)
    assert len(example.questions) == 15


@pytest.mark.parametrize("deformable", [False, True])
def test_mixed_precision(coco, deformable):
    task = build(coco, model__score_threshold=0.0, model__deformable=deformable)
    batch = batch_of(task, examples_of(task, "train"))
    state = pipeline.init_state(task, optim.sgd(0.1), precision="bf16")
    assert_close(pipeline.train_step(state, batch)[1]["loss"], gradients(task, batch)[1]["loss"], rtol=0.05)
    [found] = pipeline.eval_step(state, batch_of(task, examples_of(task, "val")))
    assert (found.boxes.dtype, len(found.boxes) > 0) == (torch.float32, True)


@pytest.mark.slow
def test_the_full_preset_takes_a_step(coco, tmp_path):
    settings = {"data.batch_size": 1, "data.num_workers": 0, "train.steps": 1, "train.accum_steps": 1}
    settings |= {"model.image_size": 128, "model.backbone_weights": "random", "guard.max_empty_share": 1.0}
    settings["precision"] = "fp32"  # In fp16, the first steps overflow until the loss scale has come down.
    train(tmp_path / "run", settings, tiny_config(coco, "full"))
    assert column(tmp_path / "run", "train", "grad_norm")[0] > 0
    assert last_tensors(tmp_path / "run")["opt_state.count"] == 1
