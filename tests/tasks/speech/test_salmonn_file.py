import json

import numpy as np
import pytest
import soundfile
import tokenizers
import torch
import transformers

import pipeline
from pipeline import Request, cli, optim
from pipeline.run.feed import loading
from pipeline.tasks.speech import beats
from pipeline.tasks.speech.framing import RATE
from pipeline.tasks.speech.salmonn_file import convert_weights
from tests import recipes
from tests.runs import flags
from tests.tasks.speech.harness import build, examples_of, tiny_config

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def expected(shared):
    return recipes.read_expected(shared, "salmonn")


def weights_of(expected, name, **other_keys):
    file = expected["files"][name]
    keys = file["keys"] | other_keys
    weights = recipes.generated(keys, expected["seed"], None if other_keys else file["check"])
    for key, entry in keys.items():
        if "same_as" in entry:
            home, original = entry["same_as"]
            weights |= {key: recipes.generated(expected["files"][home]["keys"], expected["seed"])[original]}
        elif "fixed" in entry:
            weights[key] = torch.zeros(entry["shape"])  # A loader may ignore these.
    return weights


@pytest.fixture(scope="module")
def base_models(expected, tmp_path_factory):
    """The settings that name Whisper, BEATs and the language model."""
    folder, files = tmp_path_factory.mktemp("base"), expected["files"]
    torch.save({"cfg": files["beats"]["cfg"], "model": weights_of(expected, "beats")}, folder / "BEATs.pt")
    for name, model in {
        "whisper": transformers.WhisperModel(transformers.WhisperConfig(**files["whisper"]["config"])),
        "llm": transformers.LlamaForCausalLM(transformers.LlamaConfig(**files["llm"]["config"])),
    }.items():
        assert not model.load_state_dict(weights_of(expected, name), strict=False).unexpected_keys
        model.save_pretrained(folder / name)
    words = files["llm"]["tokenizer"]["words"]
    splitter = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, words[0])
    )
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("unk_token", "bos_token", "eos_token"), words, strict=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, **special).save_pretrained(folder / "llm")
    names = {"model.whisper": "whisper", "model.llm": "llm", "model.audio_encoder": "BEATs.pt"}
    return {key: folder / name for key, name in names.items()}


@pytest.fixture
def file(expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_salmonn(expected, tmp_path, {}, {})


def write_salmonn(expected, folder, settings, keys):
    saved = {"model": weights_of(expected, "salmonn", **keys), "optimizer": {}, "scaler": None, "epoch": 0}
    torch.save(saved | {"config": {"model": expected["settings"] | settings}}, folder / "salmonn.pth")
    return folder / "salmonn.pth"


def write_clips(expected, cases, folder):
    """The cases as an annotation file, each with a task and a prompt of its own."""
    clips = {case["clip"]["name"]: case["clip"] for case in expected["cases"]}
    records, prompts = [], {}
    for case in cases:
        clip = clips[case["clip"]] if isinstance(case["clip"], str) else case["clip"]
        t = np.arange(clip["samples"]) / RATE
        x = clip["noise"] * np.random.default_rng(clip["seed"]).standard_normal(len(t)) + clip["dc"]
        for a, f, d, m, g in clip["tones"]:
            x += (
                a * np.sin(2 * np.pi * f * t + d / m * np.sin(2 * np.pi * m * t)) * np.sin(np.pi * g * t) ** 2
            )
        x[slice(*clip["silent"])] = 0
        samples = np.rint(32768 * x).astype(np.int16)
        assert np.abs(samples.astype(int)).sum() == clip["sum_of_absolute_samples"]
        soundfile.write(folder / f"{clip['name']}.wav", samples, RATE)
        records.append({"path": f"{clip['name']}.wav", "text": case["answer"], "task": clip["name"]})
        prompts[clip["name"]] = case["prompt"]
    (folder / "test.json").write_text(json.dumps({"annotation": records}))
    (folder / "test_prompt.json").write_text(json.dumps(prompts))
    return folder / "test.json"


def command(base_models, file, preset="full", **settings):
    usual = {"model.llm_dtype": "float32", "precision": "fp32", "data.num_workers": 0, "init_from": file}
    usual |= {"predict.max_new_tokens": 12, "predict.min_new_tokens": 0, "predict.beams": 1}
    return [f"--config=speech:{preset}", *flags(base_models | usual | settings)]


def values_of(task, index):
    """What the model computes for one clip, under the names of the stored values."""
    model, calls = task.model, {}
    whisper, second = model.encoders["whisper"], model.encoders["audio_encoder"]
    outputs = {"whisper": whisper, "beats_patches": second.projection, "beats_before_layers": second.norm}
    outputs |= {"beats_layer_0": second.layers[0], "beats": second.layers[-1], "qformer": model.qformer}
    for name, layer in (outputs | {"audio_tokens": model.projection}).items():
        recipes.record_calls(layer, calls, name)
    inputs = {
        "whisper_log_mel": whisper.encoder.conv1,
        "fbank": second.patch_embedding,
        "windows": model.qformer,
    }
    for name, layer in inputs.items():
        recipes.record_calls(layer, calls, name, inputs=True)
    batch = task.encode_fn(model, task.collate_fn(examples_of(task, [index], "all")))
    scores = task.eval_fn(model, batch)
    calls |= {name: calls[name][0] for name in ("whisper", "audio_tokens", "windows")}
    calls |= {"whisper_log_mel": calls["whisper_log_mel"][0][0], "fbank": calls["fbank"][0][0, 0]}
    return dict(calls) | {
        "logits": model(batch)[0],
        "loss": float(scores["loss"] / batch["answer_mask"].sum()),
        "correct": int(scores["hits"]),
        "greedy": scores["generated"][0].tolist(),
        "row_length": batch["tokens"].shape[1] + 1,  # The end token is no input here.
    }


@pytest.mark.parametrize(("variant", "frozen"), [(False, True), (False, False), (True, True)])
def test_it_computes_what_upstream_does(expected, base_models, variant, frozen, tmp_path):
    """Frozen encoders give their frames in float16, for which the file has wider tolerances."""
    chosen = (
        expected["variant"] if variant else {"settings": {}, "salmonn_keys": {}, "cases": expected["cases"]}
    )
    file = write_salmonn(expected, tmp_path, chosen["settings"], chosen["salmonn_keys"])
    settings = {"model.freeze_whisper": frozen, "model.freeze_audio_encoder": frozen, "compile": "off"}
    request = Request("eval", data=write_clips(expected, chosen["cases"], tmp_path), split="all")
    task = recipes.started_task(
        command(base_models, file, "small" if variant else "full", **settings), request
    )
    tolerance, suffix = expected["tolerance"], "_with_float16_frames" if frozen else ""
    for index, case in enumerate(chosen["cases"]):
        found, stored = values_of(task, index), case["expected"]
        for name in (name for name, value in stored.items() if isinstance(value, dict)):
            recipes.assert_sampled(found[name], stored[name], tolerance[f"tensors{suffix}"], name)
        assert found["loss"] == pytest.approx(stored["loss"], abs=tolerance[f"loss{suffix}"])
        for name in ("correct", "greedy", "row_length"):
            assert found[name] == stored[name]


def test_the_command_line_scores_and_predicts_in_batches_as_upstream_does_alone(expected, base_models, file):
    cases, words = expected["cases"], expected["files"]["llm"]["tokenizer"]["words"]
    data = write_clips(expected, cases, file.parent)
    arguments = [f"--data={data}", "--output=out", *command(base_models, file, **{"predict.pictures": 0})]
    assert cli.run(["--mode=eval", "--split=all", *arguments]) == 0
    lengths = [len(case["tokens"]["answer"]) for case in cases]
    loss = np.average([case["expected"]["loss"] for case in cases], weights=lengths)
    found = json.loads((file.parent / "out" / "results.json").read_text())["all"]["loss"]
    assert found == pytest.approx(loss, abs=expected["tolerance"]["loss_with_float16_frames"])
    assert cli.run(["--mode=predict", *arguments, "--config.predict.beams=4"]) == 0
    said = [record["output"] for record in json.loads((file.parent / "out" / "predictions.json").read_text())]
    assert said == [" ".join(words[n] for n in case["expected"]["four_beams"] if n > 2) for case in cases]


def test_distances_fall_in_upstreams_buckets(expected):
    stored, cfg = expected["relative_position_buckets"], expected["files"]["beats"]["cfg"]
    buckets = beats.distance_buckets(torch.arange(-1495, 1496), cfg["num_buckets"], cfg["max_distance"])
    assert buckets[torch.tensor(stored["key_minus_query"]) + 1495].tolist() == stored["bucket"]
    assert buckets.sum() == stored["sum_from_minus_1495_to_1495"]


def test_it_trains_and_its_settings_stay_with_the_weights(expected, base_models, file):
    variant = expected["variant"]
    write_salmonn(expected, file.parent, variant["settings"], variant["salmonn_keys"])
    settings = {"data.demo_size": 4, "data.batch_size": 2, "log.pictures": 0, "log.tensorboard": False}
    arguments = [flag for flag in command(base_models, file, "demo", **settings) if "init_from" not in flag]
    needed = {"data.min_seconds": 30, "model.qformer_heads": expected["qformer"]["num_attention_heads"]}
    needed |= {"model.lora_alpha": variant["settings"]["lora_alpha"]}
    recipes.assert_settings_stay(file, arguments, needed)


def test_encoders_that_were_trained_are_loaded_and_train_on(expected, base_models, file, demo_root):
    trained = {f"beats.{key}": 2 * weight for key, weight in weights_of(expected, "beats").items()}
    trained |= {"speech_encoder.conv1.bias": torch.ones(expected["files"]["whisper"]["config"]["d_model"])}
    torch.save({"model": weights_of(expected, "salmonn") | trained}, file)
    settings = {"data.root": demo_root, "model.freeze_audio_encoder": False, "compile": "off"}
    task = recipes.started_task(command(base_models, file, **settings), Request())
    assert task.model.encoders["whisper"].encoder.conv1.bias.eq(1).all()
    assert torch.equal(
        task.model.encoders["audio_encoder"].positions.bias, trained["beats.encoder.pos_conv.0.bias"]
    )
    task.model.encoders["audio_encoder"].train().requires_grad_()
    state = pipeline.init_state(task, optim.sgd(0.1))
    grads, _ = pipeline.compute_grads(
        state, loading.encode(state, task.collate_fn(examples_of(task, [0, 1])))
    )
    assert all(
        grad.any() and grad.isfinite().all() for name, grad in grads.items() if "k_proj.bias" not in name
    )


def test_the_full_preset_has_the_released_files_shapes(expected, base_models, demo_root, tmp_path):
    real = expected["real_size"]
    stored = {key: torch.zeros(()).expand(shape) for key, shape in real["beats"]["keys"].items()}
    torch.save({"cfg": real["beats"]["cfg"], "model": stored}, tmp_path / "BEATs.pt")
    sizes = {"hidden_size": 5120, "intermediate_size": 8, "num_hidden_layers": 40, "num_attention_heads": 40}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path / "llm")
    transformers.AutoTokenizer.from_pretrained(base_models["model.llm"]).save_pretrained(tmp_path / "llm")
    sizes = {"d_model": 1280, "encoder_attention_heads": 20, "decoder_attention_heads": 20}
    transformers.WhisperConfig(**sizes).save_pretrained(tmp_path / "whisper")
    names = {key: str(tmp_path / path.name) for key, path in base_models.items()}
    config, keys = (
        tiny_config(demo_root, "full", **names),
        real["salmonn"]["trained"] | real["salmonn"]["leftovers"],
    )
    converted = convert_weights(
        {key: torch.empty(shape, device="meta") for key, shape in keys.items()}, {}, config
    )
    changed = {key: value for key, value in converted.settings.items() if value != config[key]}
    assert changed == {"model.lora_targets": ("q_proj", "v_proj")}  # They are the default for Llama.
    model = build(demo_root, Request("check"), preset="full", **names).model
    trained = {
        n: w.shape for n, w in model.named_parameters() if w.requires_grad and not n.startswith("encoders")
    }
    assert trained == {name: weight.shape for name, weight in converted.tensors.items()}
    assert sum(shape.numel() for shape in trained.values()) == real["salmonn"]["trained_values"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model.audio_encoder": ""}, "was trained with BEATs"),
        ({"model.audio_encoder": "gone.pt"}, "does not exist"),
        ({"model.audio_encoder": "salmonn.pth"}, "is not a file of BEATs"),
        ({"model.audio_encoder": "variant.pt"}, "unsupported variant of BEATs, with deep_norm=False"),
        ({"model.audio_encoder": "cut.pt"}, "does not hold the BEATs that its cfg describes"),
        ({"model.llm": "tiny-random"}, "lacks its base models"),
        ({"data.min_seconds": 1}, "need config.data.min_seconds=30"),
    ],
)
def test_what_would_compute_something_else_is_refused(base_models, file, demo_root, settings, words, capsys):
    saved = torch.load(base_models["model.audio_encoder"])
    torch.save(saved | {"cfg": saved["cfg"] | {"deep_norm": False}}, "variant.pt")
    torch.save(saved | {"model": dict(list(saved["model"].items())[1:])}, "cut.pt")
    assert cli.run(command(base_models, file, **settings, **{"data.root": demo_root})) == 2
    assert words in capsys.readouterr().err
