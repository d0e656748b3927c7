import math
import shutil
from string import ascii_lowercase

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image
from torchvision.ops import batched_nms, roi_align

import pipeline
from pipeline.core.errors import InputError
from pipeline.data.images import read_image
from pipeline.nn.packing import pack
from pipeline.tasks.sgg import appearance
from pipeline.tasks.sgg.backbone import Backbone
from pipeline.tasks.sgg.cpu_copy import for_cpu
from pipeline.tasks.sgg.features import FeatureStore
from pipeline.tasks.sgg.geometry import pair_features, pair_masks
from pipeline.tasks.sgg.pooling import Pooler
from pipeline.tasks.sgg.winograd import WinogradConv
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
    task.prepare_fn(task.model)  # It forgets the maps in memory.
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
    monkeypatch.setattr("pipeline.tasks.sgg.appearance._UNIONS_AT_ONCE", 7)
    batch = task.collate_fn(examples_of(task, "train", [0, 1]))
    del batch["predicates"]
    assert_close(task.model(task.encode_fn(task.model, batch)).predicates, expected)


def test_a_box_is_pooled_at_its_place_on_the_level_of_its_size():
    strides = (8, 16, 32)
    ramps = [
        (torch.arange(640.0 // stride) * stride).expand(640 // stride, -1)[..., None] for stride in strides
    ]
    boxes = torch.tensor(
        [[10.0, 0, 30, 20], [100, 0, 220, 120], [0, 0, 300, 300]]
    )  # In an image of half the size.
    batch = {"boxes": boxes, "sizes": torch.full((3, 2), 320.0), "objects": pack([3])}
    pooler = Pooler(strides, resolution=1, sampling_ratio=2, image_size=640)
    rois, _ = pooler.rois(pooler.atlas([ramps], batch), torch.tensor([[0, 1]]))
    assert_close(rois[:, 0, 0], torch.diag(boxes[:, 0] + boxes[:, 2]), atol=1e-3)


@pytest.mark.parametrize(("resolution", "ratio"), [(3, 2), (7, 1), (2, 3), (3, 0)])
def test_pooling_a_batch_equals_torchvisions_roi_align(resolution, ratio, monkeypatch):
    monkeypatch.setattr("pipeline.tasks.sgg.pooling._CELLS_AT_ONCE", 5000)
    torch.manual_seed(0)
    strides, counts = (4, 16), [30, 0, 20]
    maps = [
        [torch.randn(height // stride, width // stride, stride).half() for stride in strides]
        for height, width in ((64, 48), (32, 32), (16, 64))
    ]
    # Some boxes are smaller than a cell, and some reach beyond their map.
    starts = torch.rand(50, 2) * 80 - 20
    boxes = torch.cat([starts, starts + torch.rand(50, 2) ** 3 * 70], 1)
    pooler = Pooler(strides, resolution, ratio, image_size=64)
    atlas = pooler.atlas(maps, {"boxes": boxes, "sizes": torch.full((50, 2), 64.0), "objects": pack(counts)})
    expected = [
        torch.cat(
            [
                roi_align(level.permute(2, 0, 1)[None].float(), [own], resolution, 1 / stride, ratio)
                for level, stride in zip(levels, strides, strict=True)
            ],
            1,
        )
        for levels, own in zip(maps, boxes.split(counts), strict=True)
    ]
    pooled = pooler.union_rois(atlas, torch.arange(50)[:, None].expand(-1, 2))
    assert_close(pooled, torch.cat(expected).permute(0, 2, 3, 1), atol=1e-5)


@pytest.mark.parametrize("backend", [None, "fx"])
def test_skipping_dropped_unions_gives_the_step_that_computes_them_all(demo_root, monkeypatch, backend):
    task = build(demo_root, compile="on", model__appearance_dropout=0.7, data__batch_size=10)
    batch = batch_of(task, "train")
    assert appearance._room_for_kept(len(batch["ends"]), 0.7) < 0.6 * len(batch["ends"])
    state = pipeline.init_state(task, pipeline.optim.sgd(1.0))
    step = pipeline.jit(pipeline.train_step, compile=bool(backend), backend="fx")
    skipping, metrics = step(state, batch)
    assert step.fallback is None
    monkeypatch.setattr(appearance, "_room_for_kept", lambda rows, rate: rows)
    whole, expected = pipeline.train_step(state, batch)
    assert_close((skipping.params, metrics), (whole.params, expected), atol=1e-6)


@pytest.mark.parametrize("split", ["train", "val"])
def test_autocast_changes_the_logits_only_by_rounding(demo_root, split):
    task = build(demo_root, compile="off", model__appearance_dropout=0.7)
    batch = batch_of(task, split)
    torch.manual_seed(0)
    expected = task.model.train(split == "train")(batch).predicates
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(task.model(batch).predicates.float(), expected, atol=0.02)


def test_a_unions_vector_is_that_of_its_layers_in_their_plain_order(demo_root):
    task = build(demo_root)
    batch, layers = batch_of(task, "train", [0, 1]), task.model.appearance
    masks = pair_masks(*batch["boxes"][batch["ends"]].unbind(1), side=11)
    summed = layers.union_conv(batch["union_rois"].permute(0, 3, 1, 2).contiguous()) + layers.mask_net(masks)
    assert_close(layers(batch)[1], layers.union_mlp(summed.relu().flatten(1)), atol=1e-6)


@pytest.mark.parametrize(("height", "width", "bias"), [(8, 12, False), (5, 7, True), (1, 2, True)])
def test_winograds_convolution_equals_the_plain_one(height, width, bias):
    torch.manual_seed(0)
    conv, x = torch.nn.Conv2d(3, 5, 3, padding=1, bias=bias), torch.randn(2, 3, height, width)
    torch.testing.assert_close(WinogradConv(conv)(x), conv(x))


@pytest.mark.parametrize("name", ["resnet18", "test_convnext", "test_efficientnet", "test_vit"])
def test_the_backbones_copy_for_the_cpu_gives_its_maps_and_leaves_it_alone(name):
    backbone = Backbone(tiny_config("", model__backbone=name).model, load_weights=True)
    before = {name: weight.stride() for name, weight in backbone.state_dict().items()}
    pixels = torch.randint(255, (50, 64, 3), dtype=torch.uint8)
    fast = for_cpu(backbone, pixels)
    assert any(isinstance(layer.forward, WinogradConv) for layer in fast.modules()) == (name == "resnet18")
    torch.testing.assert_close(fast(pixels), backbone(pixels), atol=1e-4, rtol=2**-10)
    assert {name: weight.stride() for name, weight in backbone.state_dict().items()} == before


class Branches(torch.nn.Module):
    """Only the first convolution's output goes to its BatchNorm alone."""

    def __init__(self):
        super().__init__()
        self.convs = torch.nn.ModuleList(torch.nn.Conv2d(2, 2, 1) for _ in range(5))
        self.norms = torch.nn.ModuleList(torch.nn.BatchNorm2d(2) for _ in range(5))

    def forward(self, x):
        convolved = [conv(x) for conv in self.convs]
        normed = [norm(y) for norm, y in zip(self.norms, convolved, strict=True)]
        return normed, convolved[1] + x, convolved[2], self.convs[3](x), self.norms[4](x)


@torch.no_grad()
def test_batchnorm_is_folded_only_where_nothing_else_sees_the_difference():
    torch.manual_seed(0)
    net, x = Branches(), torch.randn(1, 2, 3, 3)
    net(5 * x + 1)  # It moves the statistics.
    expected = net.eval()(x)
    fast = for_cpu(net, x)
    assert ["forward" in vars(norm) for norm in fast.norms] == [True, False, False, False, False]
    torch.testing.assert_close(fast(x), expected)
    assert_same(net(x), expected)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB"])
def test_the_backbone_gets_the_pixels_of_the_resized_colour_image(tmp_path, mode):
    Image.effect_noise((90, 50), 60).convert(mode).save(tmp_path / "image.png")
    expected = read_image(tmp_path / "image.png").resize((45, 25), Image.Resampling.BILINEAR)
    pixels = FeatureStore(tmp_path, 0, image_size=45).request(tmp_path / "image.png").pixels
    assert (pixels.shape, pixels.numpy().tobytes()) == ((25, 45, 3), expected.tobytes())


def test_a_file_that_changes_during_a_run_gets_new_maps(demo_root, tmp_path):
    root = shutil.copytree(demo_root, tmp_path / "copy")
    task = build(root)
    before = batch_of(task, "train", [0])
    Image.new("RGB", (128, 128)).save(root / "train/00001.png")
    after = batch_of(task, "train", [0])
    assert not torch.equal(before["box_rois"], after["box_rois"])
    assert_same(after, batch_of(build(root, data__cache_gb=0.0), "train", [0]))


def test_pair_features_of_two_boxes():
    subject, target = torch.tensor([[0.0, 0, 19, 9]]), torch.tensor([[10.0, 5, 39, 19]])
    corners = [-1, -1, 0, 0, -0.5, -0.5, 1, 1]
    logs = [math.log(ratio) for ratio in (20 / 30, 10 / 15, 2, 1, 3, 1.5)]
    offsets = [math.asinh(-15 / 600**0.5), math.asinh(-7.5 / 150**0.5)]
    expected = torch.tensor([[*corners, *logs, *offsets, 50 / 200, 50 / 450, 50 / 600]])
    assert_close(pair_features(subject, target, torch.tensor([[60.0, 80]])), expected)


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
    pixels = torch.randint(255, (96, 160, 3), dtype=torch.uint8)
    assert_same(first(pixels), second(pixels))
    assert [(level.shape[2], level.shape[1]) for level in first(pixels)] == [
        (8, 160 // s) for s in first.strides
    ]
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


def save_owl(folder, family):
    """A tiny random model, whose tokenizer spells words letter by letter."""
    letters = [*ascii_lowercase, *(letter + "</w>" for letter in ascii_lowercase)]
    tokens = {token: place for place, token in enumerate(["!", *letters, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocab=tokens, merges=[], pad_token="!")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = getattr(transformers, f"{family}Config")(
        text_config=sizes | {"vocab_size": len(tokens), "max_position_embeddings": 24},
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
        projection_dim=8,
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForObjectDetection")(config).eval()
    for head in (model.box_head, model.class_head):
        for weight in head.parameters():
            torch.nn.init.normal_(weight, std=0.25)
    model.box_head.dense2.bias.data[2:] += 2  # The boxes are large enough to overlap.
    processor = getattr(transformers, f"{family}ImageProcessor")(size={"height": 32, "width": 32})
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)
    return model, processor, tokenizer


@pytest.mark.parametrize("family", ["OwlViT", "Owlv2"])
def test_an_open_vocabulary_detector_is_asked_for_the_classes(demo_root, tmp_path, family):
    model, processor, tokenizer = save_owl(tmp_path, family)
    changes = {"model__protocol": "sgdet", "model__detector": str(tmp_path), "data__min_score": 0.0}
    for class_map, names in (
        ("", {"circle": 1, "square": 2, "triangle": 3, "frame": 4}),
        ("Round_Disc:circle", {"square": 2, "triangle": 3, "frame": 4, "round disc": 1}),
    ):
        scene = load(demo_root, data__class_map=class_map, **changes).splits["val"][0]
        text = tokenizer([f"a photo of a {name}" for name in names], padding=True, return_tensors="pt")
        with torch.no_grad():
            outputs = model(**text, **processor(Image.open(scene.image), return_tensors="pt"))
        [found] = processor.post_process_object_detection(outputs, 0, [(scene.height, scene.width)])
        kept = batched_nms(found["boxes"], found["scores"], found["labels"], 0.5)
        assert 1 < len(kept) < len(found["boxes"])
        assert scene.detections.labels.tolist() == [list(names.values())[i] for i in found["labels"][kept]]
        np.testing.assert_allclose(scene.detections.scores, found["scores"][kept], atol=1e-5)
        np.testing.assert_allclose(scene.detections.boxes, found["boxes"][kept].clip(0, 127), atol=1e-3)
    with pytest.raises(InputError, match=r"24 tokens.*a very long name"):
        load(demo_root, data__class_map="a very long name for it:circle", **changes)
