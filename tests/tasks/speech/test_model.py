import pytest
import torch
import torch.nn.functional as F
import transformers

import pipeline
from pipeline.configs.speech import get_config
from pipeline.core.task import Request
from pipeline.data.order import Order
from pipeline.data.padding import pad_alike, pad_to
from pipeline.tasks.speech import encoders, frozen_whisper, loss, parts
from pipeline.tasks.speech.qformer import QFormer
from tests.helpers import assert_close, assert_same
from tests.tasks.speech.harness import batch_of, build, examples_of, save_llm, save_whisper, started

MIXED = [0, 1, 2, 3, 4, 7]  # Three lengths of sound, three tasks, and answers of several lengths.
TWO_ENCODERS = {"model__audio_encoder": "tiny-random", "compile": "off"}
ALL_TRAIN = {f"model__freeze_{part}": False for part in ("whisper", "audio_encoder", "llm")}


def gradients(state, batch):
    grads, aux = pipeline.compute_grads(state, batch)
    return grads, aux["metrics"]


def test_whisper_at_thirty_seconds_is_hugging_faces(tmp_path):
    folder, wave = save_whisper(tmp_path), torch.randn(40_000, generator=torch.Generator().manual_seed(0)) / 9
    mel = transformers.WhisperFeatureExtractor()(wave.numpy(), sampling_rate=16000, return_tensors="pt")
    expected = transformers.WhisperModel.from_pretrained(folder).encoder(mel.input_features)
    ours = parts.load_encoder(folder, "whisper", weights=True)
    assert_close(ours(ours.prepare([pad_to(wave, [480_000])], 1500)), expected.last_hidden_state, atol=1e-5)


def test_the_qformer_is_blip2s_without_text():
    torch.manual_seed(0)
    ours = QFormer(12, queries=3, width=8, layers=2, heads=2, ffn_width=16, dropout=0.0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Blip2QFormerConfig(encoder_hidden_size=12, cross_attention_frequency=1, **sizes)
    theirs = transformers.Blip2QFormerModel(config).eval()
    for weight in ours.parameters():
        weight.data.normal_(std=0.5)
    theirs.layernorm = ours.norm
    for own, other in zip(ours.layers, theirs.encoder.layer, strict=True):
        pairs = (own.self_attention, other.attention), (own.cross_attention, other.crossattention)
        for (attention, block), norm in zip(pairs, own.norms, strict=False):
            block.attention.query, block.output.dense = attention.query, attention.output
            block.output.LayerNorm = norm
            for name in ("weight", "bias"):
                key, value = getattr(attention.key_value, name).data.chunk(2)
                getattr(block.attention.key, name).data, getattr(block.attention.value, name).data = (
                    key,
                    value,
                )
        other.intermediate_query.dense, other.output_query.dense = own.feed_forward[::2]
        other.output_query.LayerNorm = own.norms[2]
    frames = torch.randn(5, 17, 12)
    expected = theirs(query_embeds=ours.queries.expand(5, -1, -1), encoder_hidden_states=frames)
    assert_close(ours(frames), expected.last_hidden_state, atol=1e-5)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_the_loss_is_the_language_models_own_on_each_row_alone(demo_root, tmp_path, kind):
    task = build(demo_root, model__llm=save_llm(tmp_path, kind), model__queries=2)
    state, model = started(task), task.model.eval()
    rows = loss.teacher_forced(model, batch_of(state, MIXED))
    for row, (index, example) in enumerate(zip(MIXED, examples_of(task, MIXED), strict=True)):
        before, after = (
            model.llm.get_input_embeddings()(torch.tensor([tokens]))
            for tokens in (example.before, example.after + example.answer)
        )
        embeddings = torch.cat([before, model.listen(batch_of(state, [index])), after], 1)
        logits = model.llm(inputs_embeds=embeddings).logits[0, -len(example.answer) - 1 : -1]
        answer = torch.tensor(example.answer)
        assert (example.before[0], example.before.count(2), example.answer[-1]) == (2, 1, 3)  # Start and end.
        assert_close(rows["loss"][row], F.cross_entropy(logits, answer, reduction="sum"), atol=1e-4)
        assert rows["hits"][row] == (logits.argmax(1) == answer).sum()


@pytest.mark.parametrize(
    "changes", [{}, TWO_ENCODERS, TWO_ENCODERS | ALL_TRAIN], ids=["one", "two", "unfrozen"]
)
def test_accumulation_equals_the_whole_batch_with_unequal_answers(demo_root, changes):
    state = started(build(demo_root, **changes))
    singles = [batch_of(state, [index]) for index in MIXED]
    assert len({batch["answer"].shape for batch in singles}) > 1
    assert len({batch["frame_mask"].shape for batch in singles}) > 2
    whole = gradients(state, batch_of(state, MIXED))
    assert_close(gradients(state, pipeline.MicroBatches(singles)), whole, atol=2e-5, rtol=1e-4)
    mean_of_means = torch.stack([gradients(state, batch)[1]["loss"] for batch in singles]).mean()
    assert abs(mean_of_means - whole[1]["loss"]) > 1e-3


@pytest.mark.parametrize("frozen", [True, False])
def test_padding_to_buckets_and_padded_rows_change_nothing(demo_root, frozen):
    state = started(build(demo_root, model__freeze_whisper=frozen))
    plain = batch_of(state, [0, 3])
    padded, _ = pad_alike([batch_of(state, [0, 3], bucketed=True), batch_of(state, MIXED, bucketed=True)])
    assert all(a > b for a, b in zip(padded["tokens"].shape, plain["tokens"].shape, strict=True))
    assert_close(gradients(state, padded), gradients(state, plain), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "trained"),
    [
        ({}, "norms qformer projection lora"),
        ({"model__freeze_qformer": True}, "norms projection lora"),
        ({"model__freeze_projection": True, "model__lora_rank": 0}, "norms qformer"),
        ({"model__freeze_whisper": False}, "whisper norms qformer projection lora"),
        ({"model__freeze_audio_encoder": False}, "audio_encoder norms qformer projection lora"),
        ({"model__freeze_llm": False}, "norms qformer projection lora llm"),
    ],
)
def test_each_freeze_switch_decides_what_trains(demo_root, changes, trained):
    state = started(build(demo_root, **TWO_ENCODERS, **changes))
    grads, _ = gradients(state, batch_of(state, [0, 3]))

    def parts_of(names):
        return {"lora" if "lora_" in name else name.removeprefix("encoders.").split(".")[0] for name in names}

    assert parts_of(grads) == parts_of(name for name in grads if grads[name].any()) == set(trained.split())


def test_only_lora_and_the_qformer_have_dropout(demo_root, tmp_path):
    def is_random(**changes):
        state = started(build(demo_root, model__llm=save_llm(tmp_path, "gpt2"), **changes))
        batch, later = batch_of(state, [0, 3]), state.replace(step=state.step + 1)
        assert_same(gradients(state, batch), gradients(state, batch))
        return gradients(state, batch)[1]["loss"] != gradients(later, batch)[1]["loss"]

    assert not is_random(model__dropout=0.0, **TWO_ENCODERS, **ALL_TRAIN)
    assert not is_random(model__dropout=0.5, model__freeze_qformer=True, model__lora_rank=0)
    assert is_random(model__dropout=0.5, model__freeze_qformer=True)
    assert is_random(model__dropout=0.5, model__lora_rank=0)


def test_activation_checkpointing_keeps_less_and_changes_nothing(demo_root):
    def run(recompute):
        changes = {"model__dropout": 0.3, "model__freeze_whisper": False}
        state, kept = started(build(demo_root, model__activation_checkpointing=recompute, **changes)), []
        batch = batch_of(state, MIXED)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            return gradients(state, batch), sum(kept)

    (plain, much), (recomputed, little) = run(False), run(True)
    assert_close(recomputed, plain)
    assert little < 0.7 * much


@pytest.mark.parametrize(
    "changes",
    [{}, {"model__activation_checkpointing": True, "model__freeze_whisper": False}],
    ids=["plain", "recomputed"],
)
def test_the_step_is_one_graph_with_dropout(demo_root, changes):
    state = started(build(demo_root, compile="on", model__dropout=0.1, **changes))
    step = pipeline.jit(pipeline.train_step, backend="fx")
    for indices in ([0, 2], [3, 4]):
        batch = batch_of(state, indices, bucketed=True)
        (traced, metrics), (state, expected) = step(state, batch), pipeline.train_step(state, batch)
        assert_close((traced.params, metrics), (state.params, expected), atol=1e-5)
    assert (step.num_graphs, step.fallback) == (1, None)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", "bfloat16"), ("fp16", "float16"), ("fp32", "bfloat16")]
)
def test_a_sixteen_bit_language_model_trains_float32_weights(demo_root, tmp_path, precision, dtype):
    llm = save_llm(tmp_path)
    exact = started(build(demo_root, model__llm=llm))
    state = started(build(demo_root, model__llm=llm, model__llm_dtype=dtype), precision=precision)
    assert {weight.dtype for weight in state.params.values()} == {torch.float32}
    assert state.frozen["llm.model.norm.weight"].dtype == getattr(torch, dtype)
    ours, expected = (gradients(one, batch_of(one, [0, 3]))[1]["loss"] for one in (state, exact))
    assert_close(ours, expected, atol=0.05)
    assert pipeline.eval_step(state, batch_of(state, [0, 3], "val"))["generated"].shape[0] == 2


def test_cached_frames_are_the_same_bits_and_follow_the_weights(demo_root, monkeypatch):
    calls, forward = [], encoders.WhisperFrames.forward
    monkeypatch.setattr(encoders.WhisperFrames, "forward", lambda *args: calls.append(1) or forward(*args))
    first = batch_of(started(build(demo_root)), MIXED)
    assert_same(batch_of(started(build(demo_root)), MIXED), first)
    assert len(calls) == len(MIXED)
    assert_same(batch_of(started(build(demo_root, data__cache_gb=0.0)), MIXED), first)
    task = build(demo_root)
    task.model.encoders["whisper"].encoder.layer_norm.bias.data += 1
    assert not torch.equal(batch_of(started(task), MIXED)["frames"]["whisper"], first["frames"]["whisper"])


def test_a_frozen_whisper_gives_its_frames_whatever_the_batch(demo_root, tmp_path):
    task = build(demo_root, model__whisper=save_whisper(tmp_path, width=128), data__cache_gb=0.0)
    whisper = task.model.encoders["whisper"]
    for name, weight in whisper.named_parameters():
        if "bias" in name:
            weight.data.normal_(std=0.2)
    state, waves = started(task), [example.wave for example in examples_of(task, MIXED)]
    together = batch_of(state, MIXED)["frames"]["whisper"]
    assert frozen_whisper.suits(whisper)
    with torch.no_grad():
        for index, wave, frames, row in zip(
            MIXED, waves, frozen_whisper.FrozenWhisper().encode(whisper, waves), together, strict=True
        ):
            assert_close(frames, whisper(whisper.prepare([wave], len(frames)))[0], atol=2e-5)
            assert torch.equal(batch_of(state, [index])["frames"]["whisper"][0], row[: len(frames)])
            assert torch.equal(frames.half(), row[: len(frames)])


def test_an_encoder_of_another_rate_is_stretched_to_whispers_frames(tmp_path):
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_conv_pos_embedding_groups": 2,
    }
    transformers.HubertModel(transformers.HubertConfig(conv_dim=(4,) * 7, **sizes)).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000).save_pretrained(tmp_path)  # 25 frames a second.
    encoder = parts.load_encoder(str(tmp_path), "audio_encoder", weights=True)
    [frames] = encoder(encoder.prepare([torch.randn(32_000)], 110))
    assert frames.any(1).tolist() == [True] * 100 + [False] * 10


def test_the_full_model_has_the_published_shapes_on_the_meta_device(demo_root, tmp_path, monkeypatch):
    # This check reads a value, and the meta device has none.
    monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda positions: None)
    llm, whisper = save_llm(tmp_path / "llm"), tmp_path / "whisper"
    sizes = {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 40}
    transformers.LlamaConfig(vocab_size=32000, num_attention_heads=40, **sizes).save_pretrained(llm)
    sizes = {"encoder_layers": 32, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120}
    transformers.WhisperConfig(d_model=1280, decoder_attention_heads=20, **sizes).save_pretrained(whisper)
    changes = {"model__llm": llm, "model__whisper": str(whisper), "model__audio_encoder": ""}
    task = build(demo_root, Request("check"), preset="full", **changes)
    layer = 6 * 769 * 768 + 2 * 1281 * 768 + 769 * 3072 + 3073 * 768 + 3 * 2 * 768
    trained = 2 * 1280 + 3 * 768 + 2 * layer + 769 * 5120 + 40 * 2 * 2 * 8 * 5120
    llama, encoder = 13_015_864_320, 636_784_640
    assert sum(weight.numel() for weight in task.model.parameters()) == trained + llama + encoder

    model, batch = task.model.to("meta").train(), task.collate_fn(examples_of(task, [0, 3]))
    inputs = {"whisper": model.encoders["whisper"].prepare(batch.pop("waves"), 1500)}
    batch = torch.utils._pytree.tree_map(lambda x: x.to("meta"), {**batch, "frames": {}, "inputs": inputs})
    model.encoders.requires_grad_(False)
    assert model.listen(batch).shape == (2, 88, 5120)
    logits = model(batch)
    assert logits.shape == (2, batch["answer"].shape[1], 32000)
    logits.sum().backward()
    assert sum(weight.grad.numel() for weight in model.parameters() if weight.grad is not None) == trained


@pytest.mark.realdata
@pytest.mark.parametrize("collate", ["collate_fn", "bucket_fn"])
def test_padding_is_under_a_fifth_of_the_tokens_on_real_data(shared, collate):
    names = {"data__train": "multitask_train.json", "data__val": "multitask_valid.json", "data__test": "none"}
    small = get_config("small").data
    task = build(
        shared / "data" / "speech", data__batch_size=small.batch_size, data__buckets=small.buckets, **names
    )
    order = Order(len(task.sizes), small.batch_size, 0, task.sizes)
    batches = [getattr(task, collate)(examples_of(task, order.batch(number))) for number in range(32)]
    real = sum((batch["prompt_length"] + batch["answer_mask"].sum(1) - 1).sum() for batch in batches)
    assert real / sum(batch["tokens"].numel() for batch in batches) > 0.8


@pytest.mark.slow
def test_inductor_matches_eager(demo_root):
    state = started(build(demo_root, compile="on"))
    step, batch = pipeline.jit(pipeline.train_step), batch_of(state, MIXED, bucketed=True)
    assert_close(step(state, batch)[0].params, pipeline.train_step(state, batch)[0].params, atol=1e-4)
    assert (step.num_graphs, step.fallback) == (1, None)


@pytest.mark.slow
def test_small_with_wav2vec2_is_one_graph_and_loads_alike_each_time(demo_root):
    name = "facebook/wav2vec2-base-960h"
    state = started(build(demo_root, preset="small", compile="on", model__audio_encoder=name))
    assert_same(
        parts.load_encoder(name, "audio_encoder", weights=True).state_dict(),
        state.task.model.encoders["audio_encoder"].state_dict(),
    )
    step, batch = pipeline.jit(pipeline.train_step, backend="fx"), batch_of(state, [0, 3], bucketed=True)
    assert batch["frames"]["audio_encoder"].shape[2] == 768
    assert_close(step(state, batch)[1], pipeline.train_step(state, batch)[1], atol=1e-3, rtol=1e-3)
    assert (step.num_graphs, step.fallback) == (1, None)
