import itertools
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.nn import crf as crf_module
from pipeline.nn.crf import CRF


def problem(lengths, tags, seed=0, scale=2.0):
    torch.manual_seed(seed)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    emissions = (scale * torch.randn(*mask.shape, tags, dtype=torch.float64)).requires_grad_()
    return CRF(tags).double(), emissions, torch.randint(tags, mask.shape), mask


def path_scores(crf, emissions, paths):
    moves = crf.transitions[paths[:, :-1], paths[:, 1:]].sum(1)
    emitted = emissions[torch.arange(paths.shape[1]), paths].sum(1)
    return crf.start[paths[:, 0]] + emitted + moves + crf.end[paths[:, -1]]


def all_paths(length, tags):
    return torch.tensor(list(itertools.product(range(tags), repeat=length)))


problems = given(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.integers(1, 3), st.integers(0, 999))
seeded = settings(max_examples=40, derandomize=True, deadline=None)


@seeded
@problems
def test_loss_and_gradients_match_enumeration(lengths, tags, seed):
    crf, emissions, gold, mask = problem(lengths, tags, seed)
    expected = torch.stack(
        [
            path_scores(crf, own, all_paths(n, tags)).logsumexp(0) - path_scores(crf, own, path[None, :n])[0]
            for own, path, n in zip(emissions, gold, lengths, strict=True)
        ]
    )
    actual, weights = crf(emissions, gold, mask), torch.rand(len(lengths), dtype=torch.float64)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, [emissions, *crf.parameters()], weights) for loss in (actual, expected))
    )


@seeded
@problems
def test_constrained_viterbi_matches_enumeration(lengths, tags, seed):
    crf, emissions, _, mask = problem(lengths, tags, seed)
    allowed, allowed_first = torch.rand(tags, tags) < 0.6, torch.rand(tags) < 0.6
    allowed[0, 0] = allowed_first[0] = True
    decoded, scores = crf.decode(emissions, mask, allowed, allowed_first)
    for row, length in enumerate(lengths):
        paths = all_paths(length, tags)
        paths = paths[allowed_first[paths[:, 0]] & allowed[paths[:, :-1], paths[:, 1:]].all(1)]
        best, index = path_scores(crf, emissions[row], paths).max(0)
        assert decoded[row, :length].tolist() == paths[index].tolist()
        torch.testing.assert_close(scores[row], best)


def results(crf, emissions, gold, mask):
    loss = crf(emissions, gold, mask)
    paths, scores = crf.decode(emissions, mask)
    return loss, torch.autograd.grad(loss.sum(), [emissions, *crf.parameters()]), paths[mask], scores


@pytest.mark.parametrize("scale", [1.0, 3000.0])
def test_chunks_give_what_the_plain_recursion_gives(scale, monkeypatch):
    inputs = problem([301, 128, 1], 5, scale=scale)
    chunked = results(*inputs)
    monkeypatch.setattr(crf_module, "_MAX_CHUNKED_WORK", 0)
    torch.testing.assert_close(chunked, results(*inputs), rtol=1e-6, atol=1e-6)


def test_padding_may_hold_anything():
    crf, emissions, gold, mask = problem([9, 4, 1], 4)
    spoilt = emissions.detach().masked_fill(~mask[..., None], torch.nan).requires_grad_()
    torch.testing.assert_close(
        results(crf, spoilt, gold.masked_fill(~mask, -100), mask), results(crf, emissions, gold, mask)
    )


def test_tied_scores_still_give_one_of_the_best_paths():
    crf, emissions, _, mask = problem([40], 2, scale=0.0)
    crf.load_state_dict({"transitions": 1 - torch.eye(2), "start": torch.zeros(2), "end": torch.zeros(2)})
    assert crf.decode(emissions, mask)[0].diff().abs().all()


def test_torch_func_gets_the_same_gradient():
    crf, emissions, gold, mask = problem([6, 3], 3)
    grad = torch.func.grad(lambda scores: crf(scores, gold, mask).sum())(emissions.detach())
    torch.testing.assert_close(grad, results(crf, emissions, gold, mask)[1][0])


def test_an_uncompiled_loss_does_not_import_dynamo():
    code = """
import sys, torch
from pipeline.nn.crf import CRF
CRF(3)(torch.randn(2, 4, 3), torch.zeros(2, 4).long(), torch.ones(2, 4).bool()).sum().backward()
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
