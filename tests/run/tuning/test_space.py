import itertools
import math

import pytest

from pipeline import InputError
from pipeline.run.tuning import checks, overrides, sampling
from pipeline.run.tuning.ledger import Ledger, Outcome
from pipeline.run.tuning.plots import importances
from pipeline.run.tuning.space import read_space
from tests.run.tuning import searches

SGD = {"optim.name": "sgd"}
NAME = ("optim.name", "choice", ("sgd", "adamw"))
LR = ("optim.lr", "log_uniform", 1e-5, 1e-1)


def points(entries, count=300):
    space = read_space(searches.configured(entries))
    return list(itertools.islice(sampling.random_points(space, seed=0), count))


def test_each_kind_covers_its_range_on_its_scale():
    drawn = points(
        (LR, ("model.dropout", "uniform", 0.0, 0.5), ("toy.heads", "int", 1, 4), NAME),
    )
    assert all(1e-5 <= point["optim.lr"] <= 1e-1 and 0 <= point["model.dropout"] <= 0.5 for point in drawn)
    assert 0.4 < sum(point["optim.lr"] < 1e-3 for point in drawn) / len(drawn) < 0.6
    assert 0.4 < sum(point["model.dropout"] < 0.25 for point in drawn) / len(drawn) < 0.6
    assert {point["toy.heads"] for point in drawn} == {1, 2, 3, 4}
    assert {point["optim.name"] for point in drawn} == {"sgd", "adamw"}


def test_conditions_choose_keys_and_ranges():
    drawn = points(
        (
            NAME,
            ("optim.momentum", "uniform", 0.5, 0.9, SGD),
            ("optim.lr", "uniform", 0.1, 1.0, SGD),
            ("optim.lr", "uniform", 0.001, 0.01, {"optim.name": ["adam", "adamw"]}),
        ),
        count=40,
    )
    kinds = {(point["optim.name"], "optim.momentum" in point, point["optim.lr"] >= 0.1) for point in drawn}
    assert kinds == {("sgd", True, True), ("adamw", False, False)}


def test_a_narrow_range_is_not_rounded_away():
    drawn = [
        point["optim.ema_decay"] for point in points((("optim.ema_decay", "uniform", 0.9999, 0.99999),), 50)
    ]
    assert all(0.9999 <= value <= 0.99999 for value in drawn)
    assert len(set(drawn)) > 45


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("optim.betas", (0.8, 0.95)),
        ("optim.freeze", ("0.*",)),
        ("optim.freeze", ()),
        ("optim.groups", (("0", 0.1),)),
        ("optim.lr", 1.234e-05),
        ("guard.max_loss", None),
        ("toy.batchnorm", False),
        ("toy.label", "none"),
    ],
)
def test_a_value_survives_being_written_as_a_flag(key, value):
    config = overrides.overridden(searches.configured(settings={"guard.max_loss": 9.0}), {key: value})
    assert config[key] == value


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([("optim.rl", "uniform", 0, 1)], "no key optim.rl. Did you mean optim.lr"),
        ([("optim", "uniform", 0, 1)], "is a section"),
        ([("optim.lr", "loguniform", 0.1, 1)], "Did you mean log_uniform"),
        ([("optim.lr", "uniform", 1, 0.1)], "optim.lr.*lower one first"),
        ([("optim.lr", "uniform", 0.1, math.inf)], "two finite numbers"),
        ([("optim.lr", "uniform", {})], "two finite numbers"),
        ([("optim.lr", "log_uniform", 0, 1)], "must start above 0"),
        ([("toy.width", "uniform", 2, 8)], "toy.width holds values of type int"),
        ([("toy.width", "int", 2.5, 8)], "whole numbers"),
        ([("toy.width", "choice", [2, "wide"])], "'wide' is not"),
        ([("toy.width", "choice", [])], "one list of values"),
        ([("toy.width", "choice", 2, 4)], "one list of values"),
        ([("toy.width", "choice", [2, 2])], "listed twice"),
        ([("toy.width", "choice", [print])], "A choice must be"),
        (["optim.lr"], "Write it like"),
        ([], "must be a list of entries"),
        ([LR, LR], "optim.lr is searched twice"),
        ([NAME, LR, (*LR, SGD)], "optim.lr is searched twice"),
        ([(*LR, SGD), NAME], "must come after"),
        ([(*LR, SGD)], "never be searched"),
        ([NAME, (*LR, {"optim.name": "SGD"})], "never be searched"),
        ([(*LR, {"optimizer": "sgd"})], "no key optimizer"),
        ([LR, (*NAME, {"optim.lr": 0.01})], "continuous range"),
        ([("optim.name", "choice", ["sgd", "lion"]), LR], "optim.name cannot be 'lion'"),
        ([LR, ("model.dropout", "uniform", 0.0, 1.0)], "model.dropout cannot be 1.0.*below 1"),
        ([NAME, ("optim.momentum", "uniform", 0.5, 1.5, SGD)], "optim.momentum cannot be 1.5"),
        ([("toy.width", "choice", [4, 7]), LR], "toy.width cannot be 7.*multiple"),
        ([("data.batch_size", "choice", [8, 64])], "data.batch_size cannot be 64.*tune.epoch_examples"),
        ([("train.accum_steps", "int", 1, 16)], "train.accum_steps cannot be 16"),
        ([("train.epochs", "int", 1, 3)], "train.epochs cannot be searched"),
        ([("monitor.mode", "choice", ["min", "max"])], "could not be compared"),
        ([("data.num_workers", "int", 0, 2)], "data.num_workers cannot be searched"),
    ],
)
def test_a_wrong_space_is_refused_before_any_trial(tmp_path, entries, message):
    with pytest.raises(InputError, match=message):
        searches.tune(tmp_path / "search", tuple(entries))
    assert not (tmp_path / "search").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tune.engine", "hyperopt"),
        ("tune.sampler", "grid"),
        ("tune.space", "optimiser"),
        ("tune.trials", 0),
        ("tune.epochs", 0),
        ("tune.epoch_examples", 4),
        ("tune.grace_epochs", 0),
        ("tune.reduction_factor", 1),
        ("tune.cpus_per_trial", 0),
        ("tune.gpus_per_trial", 2.0),
        ("tune.address", "auto"),
        ("monitor.metric", "none"),
        ("monitor.metric", "acuracy"),
        ("data.val", "none"),
        ("checkpoint.resume_from", "elsewhere"),
    ],
)
def test_a_wrong_setting_is_named_and_leaves_nothing(tmp_path, key, value):
    with pytest.raises(InputError, match=key):
        searches.tune(tmp_path / "search", settings={key: value})
    assert not (tmp_path / "search").exists()


@pytest.mark.parametrize("address", ["local", "head-node", "ray://127.0.0.1:10001"])
def test_an_address_must_name_a_cluster(address):
    with pytest.raises(InputError, match="HOST:PORT or auto"):
        checks.check_settings(searches.configured(settings={"tune.engine": "ray", "tune.address": address}))


def played(tmp_path, sampler, trials):
    """A search without training, of a loss that only the rate moves: it is lowest at 1e-2."""
    config = searches.configured((LR, ("model.dropout", "uniform", 0.0, 0.5)), {"tune.sampler": sampler})
    ledger = Ledger(config, read_space(config), tmp_path / sampler, on_finish=lambda *_: None)
    with sampling.quiet_optuna():
        for _ in range(trials):
            trial = ledger.add(ledger.space.draw(sampling.study_of(ledger).ask()))
            ledger.evaluated(trial, 1, (math.log10(trial.params["optim.lr"]) + 2) ** 2, lambda *_: False)
            ledger.finish(trial, Outcome(steps=1, threads=1))
    return ledger


@pytest.mark.parametrize(("sampler", "trials"), [("tpe", 30), ("gp", 14)])
def test_a_model_based_sampler_does_better_than_chance(tmp_path, sampler, trials):
    guided, blind = (played(tmp_path, name, trials) for name in (sampler, "random"))
    late = [sum(map(ledger.value, ledger.trials[10:])) for ledger in (guided, blind)]
    assert late[0] < late[1] / 2


def test_importance_finds_the_key_that_matters(tmp_path):
    with sampling.quiet_optuna():
        shares = importances(played(tmp_path, "random", 40))
    assert shares["optim.lr"] > 2 * shares["model.dropout"]
