import shutil
import sys

import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.nn.packing import pack
from pipeline.tasks.sgg.appearance import Pooler
from pipeline.tasks.sgg.backbone import Backbone
from pipeline.tasks.sgg.geometry import pair_masks
from tests.helpers import assert_close, assert_same
from tests.tasks.sgg.harness import batch_of, build, examples_of, load, tiny_config


def test_hits_and_misses_give_the_same_bits_and_hits_decode_nothing(demo_root):
    task = build(demo_root)
    assert examples_of(task, "train", [0])[0].image.pixels is not None
    missed = batch_of(task, "train", [0, 1])
    assert examples_of(build(demo_root), "train", [0])[0].image.pixels is None
    assert_same(batch_of(task, "train", [0, 1]), missed)
    assert_same(batch_of(build(demo_root, data__cache_gb=0.0), "train", [0, 1]), missed)


def test_an_entry_that_vanishes_after_loading_is_computed_again(demo_root, tmp_path):
    task = build(demo_root, data__cache_dir=str(tmp_path / "cache"))
    expected = batch_of(task, "train", [0])
    collated = task.bucket_fn(examples_of(task, "train", [0]))
    shutil.rmtree(tmp_path / "cache")
    assert_same(task.encode_fn(task.model, collated), expected)


def test_the_cache_follows_the_weights_and_the_files_content(demo_root, tmp_path):
    root = shutil.copytree(demo_root, tmp_path / "copy")
    batch_of(build(demo_root), "train", [0, 1])
    Image.new("RGB", (128, 128)).save(root / "train/00002.png")
    task = build(root, model__hidden_dim=4)
    assert [example.image.pixels is None for example in examples_of(task, "train", [0, 1])] == [True, False]
    next(task.model.backbone.parameters()).add_(1)
    task.prepare_fn(task.model)
    assert examples_of(task, "train", [0])[0].image.pixels is not None


def test_pooling_in_pieces_for_evaluation_equals_pooling_for_training(demo_root, monkeypatch):
    task = build(demo_root, compile="off")
    expected = task.model.eval()(batch_of(task, "train", [0, 1])).predicates
    monkeypatch.setattr("pipeline.tasks.sgg.appearance._PAIRS_AT_ONCE", 7)
    batch = task.collate_fn(examples_of(task, "train", [0, 1]))
    del batch["predicates"]
    assert_close(task.model(task.encode_fn(task.model, batch)).predicates, expected)


def test_a_box_is_pooled_at_its_place_on_the_level_of_its_size():
    strides = (8, 16, 32)
    ramps = [(torch.arange(640.0 // stride) * stride).expand(1, 640 // stride, -1) for stride in strides]
    boxes = torch.tensor(
        [[10.0, 0, 30, 20], [100, 0, 220, 120], [0, 0, 300, 300]]
    )  # In an image of half the size.
    batch = {"boxes": boxes, "sizes": torch.full((3, 2), 320.0), "objects": pack([3])}
    [rois] = Pooler(strides, resolution=1, sampling_ratio=2, image_size=640).box_rois([ramps], batch)
    assert_close(rois[:, :, 0, 0], torch.diag(boxes[:, 0] + boxes[:, 2]), atol=1e-3)


def test_masks_show_where_the_two_boxes_lie():
    [masks] = pair_masks(torch.tensor([[10.0, 10, 19, 29]]), torch.tensor([[25.0, 10, 29, 19]]), side=2)
    assert masks.tolist() == [[[1, 0], [1, 0]], [[0, 0.5], [0, 0]]]


@pytest.mark.parametrize(("name", "suffix"), [("test_convnext", "pth"), ("test_vit", "safetensors")])
def test_other_timm_families_load_from_a_local_file(tmp_path, name, suffix):
    path = tmp_path / f"weights.{suffix}"
    weights = timm.create_model(name).state_dict()
    (torch.save if suffix == "pth" else safetensors.torch.save_file)(weights, path)
    config = tiny_config(
        "", model__backbone=name, model__backbone_weights=str(path), model__image_size=160
    ).model
    first, second = (Backbone(config, load_weights=True) for _ in range(2))
    pixels = torch.randint(255, (3, 96, 160), dtype=torch.uint8)
    assert_same(first(pixels), second(pixels))
    assert [(len(level), level.shape[2]) for level in first(pixels)] == [(8, 160 // s) for s in first.strides]
    config.backbone = "test_resnet"
    with pytest.raises(InputError, match="lacks conv1"):
        Backbone(config, load_weights=True)


def test_a_weights_file_that_would_run_code_is_refused(tmp_path):
    torch.save({"conv1.weight": shutil.which}, tmp_path / "weights.pth")
    with pytest.raises(InputError, match="plain tensors"):
        Backbone(
            tiny_config("", model__backbone_weights=str(tmp_path / "weights.pth")).model, load_weights=True
        )


def test_a_hugging_face_detector_supplies_the_boxes_once(demo_root, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.YolosConfig(
        **sizes, image_size=[32, 32], num_detection_tokens=5, id2label={0: "Disc"}
    )
    transformers.YolosForObjectDetection(config).save_pretrained(tmp_path / "detector")
    transformers.YolosImageProcessor().save_pretrained(tmp_path / "detector")
    changes = {
        "model__protocol": "sgdet",
        "model__detector": str(tmp_path / "detector"),
        "model__detector_size": 32,
    }
    first = load(demo_root, data__class_map="disc:circle", **changes).splits["val"][0].detections
    assert first.labels.tolist() == [1] * 5
    assert 32 < first.boxes.max() < 128

    monkeypatch.setattr(transformers.YolosForObjectDetection, "forward", None)
    again = load(demo_root, data__class_map="disc:circle", **changes).splits["val"][0].detections
    assert again.boxes.tolist() == first.boxes.tolist()


def test_a_missing_extra_is_named(demo_root, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"purestep\[detector\]"):
        load(demo_root, model__protocol="sgdet", model__detector="any")
