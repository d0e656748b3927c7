import pytest
import torch

import pipeline
from pipeline.core.task import Request
from tests.tasks.speech.harness import batch_of, build, examples_of, save_llm, started

ROWS = [0, 1, 2, 3, 5, 7]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return save_llm(tmp_path_factory.mktemp("llm"))


def listening(root, **changes):
    """A state whose split "predict" holds the training clips, which differ in length."""
    assets = build(root, **changes).assets
    return started(build(root, Request("predict", assets, root / "train.json"), **changes))


def decode(state, rows=ROWS):
    outputs = pipeline.eval_step(state, batch_of(state, rows, "predict"))
    return state.task.predict_fn(examples_of(state.task, rows, "predict"), outputs)


def texts(root, **changes):
    return [record["output"] for record in decode(listening(root, **changes))]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])  # Rotary and absolute positions.
@pytest.mark.parametrize("beams", [1, 3])
def test_a_padded_batch_says_what_each_clip_says_alone(demo_root, tmp_path, kind, beams):
    state = listening(demo_root, model__llm=save_llm(tmp_path, kind), predict__beams=beams)
    together = decode(state)
    assert len(set(batch_of(state, ROWS, "predict")["prompt_length"].tolist())) > 2
    assert len({record["output"] for record in together}) > 1
    assert together == [decode(state, [row])[0] for row in ROWS]


def test_greedy_decoding_is_the_training_models_argmax(demo_root, llm):
    """Which also shows that the settings in the model's own generation_config.json do not apply."""
    state = listening(demo_root, model__llm=llm, predict__min_new_tokens=0)
    batch = batch_of(state, ROWS, "predict")
    generated = pipeline.eval_step(state, batch)["generated"]
    assert any(len(set(row)) < len(row) and 3 not in row for row in generated.tolist())
    places = batch["prompt_length"][:, None] + torch.arange(generated.shape[1])
    tokens = torch.cat([batch["tokens"], torch.zeros_like(generated)], 1).scatter(1, places, generated)
    forced = state.task.model.eval()({**batch, "tokens": tokens, "answer": generated}).argmax(-1)
    before_end = (generated == 3).cumsum(1) == 0
    assert torch.equal(forced[before_end], generated[before_end])


def test_each_generation_setting_applies(demo_root):
    greedy = texts(demo_root)
    assert max(len(text.split()) for text in greedy) > 2
    assert max(len(text.split()) for text in texts(demo_root, predict__max_new_tokens=2)) == 2
    assert texts(demo_root, predict__beams=4) != greedy
    assert texts(demo_root, predict__repetition_penalty=50.0) != greedy
    sampled = texts(demo_root, predict__sample=True)
    assert greedy != sampled == texts(demo_root, predict__sample=True)
    assert texts(demo_root, predict__sample=True, predict__temperature=1e-4) == greedy
    assert texts(demo_root, predict__sample=True, predict__top_p=1e-6) == greedy


def test_the_end_token_and_the_settings_around_it(demo_root):
    def records(**changes):
        """Of a model that at every place gives the end token 0.6, and one word the rest."""
        state = listening(demo_root, **changes)
        tokens = state.task.assets["tokens"]
        logits = torch.full([len(tokens)], -30.0)
        logits[[tokens.index("[EOS]"), tokens.index("hum")]] = torch.tensor([0.6, 0.4]).log()
        state.task.model.llm.lm_head.register_forward_hook(lambda _, __, out: logits.expand_as(out))
        [record] = decode(state, [0])
        return record["output"], record["empty"], record["unfinished"]

    assert records(predict__min_new_tokens=0) == ("", True, False)
    assert records() == ("hum", False, False)
    assert records(predict__min_new_tokens=3, predict__max_new_tokens=3) == ("hum hum hum", False, True)
    assert records(predict__beams=2) == ("hum", False, False)
    assert len(records(predict__beams=2, predict__length_penalty=3.0)[0].split()) > 3
