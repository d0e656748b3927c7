import json
import zlib

import numpy as np
import pytest
import torch
import transformers
from einops import rearrange
from PIL import Image

from pipeline import Request, cli
from pipeline.tasks.grounding.inference import in_file
from pipeline.tasks.grounding.views import Augmentation, Sizing, View
from tests import recipes
from tests.runs import ROOT, flags, last_tensors
from tests.test_documented_commands import commands_of

pytestmark = pytest.mark.reference
BRIEF = {"data.batch_size": 2, "train.accum_steps": 1, "data.num_workers": 0, "model.image_size": 64}
BRIEF |= {"precision": "fp32", "guard.max_empty_share": 1, "log.pictures": 0, "log.tensorboard": False}


@pytest.fixture(scope="module")
def expected(shared):
    return recipes.read_expected(shared, "glip")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_case(expected, name, folder, **extra):
    """The case's checkpoint, and the flags that name its tokenizer."""
    case, layout = expected["cases"][name], expected["file"]
    weights = {
        key: recipes.drawn([case["seed"], zlib.crc32(key.encode())], *entry)
        for key, entry in case["weights"].items()
    }
    for key, check in case["weight_checks"].items():
        assert float(weights[key].double().sum()) == pytest.approx(check["sum"], abs=1e-4)
    weights |= {key: buffer_of(entry) for key, entry in case["buffers"].items()} | extra
    prefixed = {layout["prefix"] + key: weight for key, weight in weights.items()}
    torch.save({layout["entry"]: prefixed, "optimizer": {"state": {}}, "iteration": 7}, folder / "glip.pth")
    if "vocabulary" not in case:
        return folder / "glip.pth", []
    transformers.AutoConfig.for_model(**case["bert_config"]).save_pretrained(folder / "bert")
    vocabulary = {word: number for number, word in enumerate(case["vocabulary"])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder / "bert")
    return folder / "glip.pth", flags({"model.text_encoder": folder / "bert"})


def buffer_of(entry):
    if entry["rule"] == "stored":
        return torch.tensor(entry["values"])
    if entry["rule"] == "arange":
        return torch.arange(entry["shape"][1])[None]
    side = round(entry["shape"][0] ** 0.5)
    cells = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    return (cells[:, None] - cells + side - 1) @ torch.tensor([2 * side - 1, 1])


def write_example(example, path):
    """Writes the image, and returns the flags that ask for its phrases at its own size."""
    image = example["image"]
    pixels = np.full((image["height"], image["width"], 3), image["background"])
    for left, top, right, bottom, *colour in image["rectangles"]:
        pixels[top:bottom, left:right] = colour
    pixels = (pixels + np.random.default_rng(image["seed"]).integers(0, 64, pixels.shape)).astype(np.uint8)
    assert zlib.crc32(pixels.tobytes()) == image["crc32"]
    Image.fromarray(pixels).save(path)
    caption = example["caption"]
    for start, end in reversed(example["spans"]):
        caption = f"{caption[:start]}[{caption[start:end]}]{caption[end:]}"
    return flags({"predict.caption": caption, "model.image_size": min(pixels.shape[:2])})


def maps_and_outputs(task):
    """What the network computes for the task's one image, under the names of the stored values."""
    model, calls = task.model, {}
    first, last = model.blocks[0], model.blocks[-1]
    layers = {"bert": model.text_encoder, "stem": model.backbone.net.layers_0, "swin": model.backbone}
    layers |= {"fpn": model.pyramid, "first": first, "last": last, "head": model.head, "fusion": first.fusion}
    for name, layer in layers.items():
        if layer is not None:
            recipes.record_calls(layer, calls, name)
    recipes.record_calls(model.backbone.net, calls, "pixels", inputs=True)
    batch = task.collate_fn([task.splits["predict"][0]])
    task.eval_fn(model, batch)
    found = {
        "pixels": calls["pixels"][0],
        "bert": calls["bert"],
        "swin.stride4": calls["stem"].permute(0, 3, 1, 2),
    }
    found |= {f"swin.stride{8 << level}": value for level, value in enumerate(calls["swin"])}
    found |= {"block0.text_layer": calls["first"][1], "last.text": calls["last"][1]}
    counts = [level[0, 0].numel() for level in calls["fpn"]]
    levels = {"fpn": calls["fpn"], "block0.dyconv": calls["first"][0], "last.dyconv": calls["last"][0]}
    levels |= {
        name: getattr(calls["head"], name).split(counts, 1)
        for name in ("token_logits", "deltas", "centerness")
    }
    if "fusion" in calls:
        cells, found["block0.fusion.text"] = calls["fusion"]
        parts = zip(cells.split(counts, 1), calls["fpn"], strict=True)
        levels["block0.fusion"] = [rearrange(x, "b (h w) c -> b c h w", h=like.shape[2]) for x, like in parts]
    found |= {
        f"{name}.{level}": value for name, values in levels.items() for level, value in enumerate(values)
    }
    return batch["questions"][0].prompts[0], {name: value[0] for name, value in found.items()}


def count_matched(example, entries, tolerance):
    stored, matched = example["detections"], 0
    for box, score, phrase in zip(stored["boxes"], stored["scores"], stored["phrases"], strict=True):
        matched += any(
            entry["tokens_positive"] == [example["spans"][phrase]]
            and abs(entry["score"] - score) <= tolerance["score"]
            and np.abs(np.subtract([x, y, x + width - 1, y + height - 1], box)).max() <= tolerance["box"]
            for entry in entries
            for x, y, width, height in [entry["bbox"]]
        )
    return matched


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("tiny", "full"),
        ("tiny_a", "demo"),
        ("tiny_l", "demo"),
        pytest.param("glip_t", "demo", marks=pytest.mark.slow),  # It downloads BERT's tokenizer.
    ],
)
def test_it_computes_what_upstream_does(expected, name, preset, tmp_path):
    file, tokenizer = write_case(expected, name, tmp_path)
    image, tolerance = tmp_path / "image.png", expected["tolerance"]
    for example in expected["cases"][name]["examples"]:
        arguments = [f"--config=grounding:{preset}", *tokenizer, *write_example(example, image)]
        arguments += flags({"init_from": file, "model.max_image_size": 1333, "data.num_workers": 0})
        prompt, found = maps_and_outputs(recipes.started_task(arguments, Request("predict", data=image)))
        assert prompt.tokens.tolist() == example["token_ids"]
        assert [np.flatnonzero(row).tolist() for row in prompt.positive] == example["phrase_tokens"]
        for key, stored in (example["maps"] | example["outputs"]).items():
            recipes.assert_sampled(found[key], stored, tolerance["tensors"] * stored["std"], key)

        assert cli.run(["--mode=predict", f"--data={image}", "--output=out", *arguments]) == 0
        entries = json.loads((tmp_path / "out" / "predictions.json").read_text())
        assert count_matched(example, entries, tolerance) >= tolerance["least_matched"]


def test_images_and_boxes_are_resized_as_upstream_does(expected):
    sizing = Sizing(800, 1333, as_glip=True)
    for case in expected["resize"]["cases"]:
        view = View.of(tuple(case["file"]), sizing.canvas(case["file"]), sizing, Augmentation())
        assert list(view.scaled) == case["resized"]
        [box] = in_file(torch.tensor([case["box"]]).double(), view).numpy()
        assert [*box[:2], *(box[2:] - box[:2])] == pytest.approx(case["coco_bbox"], abs=1e-3)
        assert view.move(box[None])[0][0] - [0, 0, 1, 1] == pytest.approx(case["box"], abs=1e-3)


def test_it_is_scored_without_training_data(expected, coco, tmp_path):
    file, tokenizer = write_case(expected, "tiny", tmp_path)
    [annotations] = coco.glob("val*/*.json")
    command = [
        "--mode=eval",
        "--config=grounding:full",
        f"--data={annotations}",
        "--split=all",
        "--output=out",
    ]
    assert cli.run([*command, *tokenizer, *flags(BRIEF | {"init_from": file})]) == 0
    assert json.loads((tmp_path / "out" / "results.json").read_text())["all"]["AR@100"] > 0


@pytest.mark.parametrize(
    "name", ["tiny", *(pytest.param(n, marks=pytest.mark.slow) for n in ("tiny_a", "tiny_l"))]
)
def test_it_trains_and_its_arithmetic_stays_with_the_weights(expected, name, coco, tmp_path):
    file, tokenizer = write_case(expected, name, tmp_path)
    arguments = ["--config=grounding", *tokenizer, *flags(BRIEF | {"data.root": coco})]
    needed = {"model.glip_arithmetic": True, "model.hidden_dim": 64, "model.fusion": name != "tiny_a"}
    recipes.assert_settings_stay(file, arguments, needed)


@pytest.mark.parametrize(
    ("recipe", "trained"),
    [
        ({"optim.freeze": "backbone,pyramid,text_encoder,blocks"}, "head"),
        (
            {
                "optim.freeze": "backbone,pyramid,text_encoder,blocks,head",
                "model.prompt_tuning": True,
                "data.shuffle_classes": False,
            },
            "prompt_offsets",
        ),
    ],
)
def test_linear_probing_and_prompt_tuning_train_their_part_alone(expected, recipe, trained, coco, tmp_path):
    file, tokenizer = write_case(expected, "tiny", tmp_path)
    settings = BRIEF | recipe | {"init_from": file, "data.root": coco, "train.steps": 1}
    assert cli.run(["--config=grounding:full", "--workdir=run", *tokenizer, *flags(settings)]) == 0
    params = {k: v for k, v in last_tensors(tmp_path / "run").items() if k.startswith("params.")}
    assert {name.split(".")[1] for name in params} == {trained}
    assert all(weight.any() for weight in params.values())


@pytest.mark.slow
def test_the_documented_fine_tuning_command_trains_in_mixed_precision(expected, coco, tmp_path):
    _, tokenizer = write_case(expected, "tiny", tmp_path)
    page = ROOT / "docs" / "reference_checkpoints.md"
    [command] = [arguments for line, arguments in commands_of(page) if "schedule=plateau" in line]
    settings = {"data.root": coco, "data.num_workers": 0, "model.image_size": 64, "train.steps": 16}
    settings |= {"train.eval_every_epochs": 0, "log.pictures": 0, "compile": "off"}
    assert cli.run([*command, "--config=grounding:full", "--workdir=run", *tokenizer, *flags(settings)]) == 0
    assert last_tensors(tmp_path / "run")["opt_state.count"] > 0


def test_a_prompt_tuned_file_shifts_each_tokens_features(expected, tmp_path):
    case, image = expected["cases"]["tiny_a"], tmp_path / "image.png"
    offsets = torch.randn(1000, case["bert_config"]["hidden_size"])
    file, tokenizer = write_case(expected, "tiny_a", tmp_path, **{"rpn.tunable_linear.weight": offsets})
    arguments = ["--config=grounding:full", f"--config.init_from={file}", *tokenizer]
    task = recipes.started_task(
        [*arguments, *write_example(case["examples"][0], image)], Request("predict", data=image)
    )
    _, found = maps_and_outputs(task)
    assert torch.equal(found["last.text"], found["bert"] + offsets[: len(found["bert"])])


def test_what_would_compute_something_else_is_refused(expected, tmp_path, capsys):
    file, tokenizer = write_case(expected, "tiny_a", tmp_path)

    def refusal(*arguments):
        assert cli.run(["--config=grounding", f"--config.init_from={file}", *arguments]) == 2
        return capsys.readouterr().err

    assert "Name the BERT that it was trained with" in refusal()
    assert "need config.model.glip_arithmetic=True" in refusal(
        *tokenizer, "--config.model.glip_arithmetic=false"
    )
    weights = torch.load(file)["model"]
    torch.save({key: weight for key, weight in weights.items() if "backbone.body" not in key}, file)
    assert "DesCo-FIBER, are not supported" in refusal(*tokenizer)
    torch.save({key: weight for key, weight in weights.items() if "position_bias" not in key}, file)
    assert "cannot be converted" in refusal(*tokenizer)
