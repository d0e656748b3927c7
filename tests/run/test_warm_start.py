import argparse
import json
import shutil

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.torch
import torch
from flax import nnx
from flax.training import train_state
from torch import nn

import pipeline
from pipeline import InputError, cli, load_weights, optim
from pipeline.interop import weight_files
from pipeline.run.config import building
from pipeline.run.store import checkpoints
from pipeline.run.store.rundir import RunDir
from tests import runs, toy
from tests.helpers import assert_same, classify, mlp
from tests.interop.models import NNX_RENAMES, RENAMES, Net, NnxNet, net_state
from tests.saved_files import read_if_torch_reads_the_legacy_format


def trained():
    model = mlp(batchnorm=True, seed=1)
    model(torch.randn(5, 4))
    return model.state_dict()


def prefixed(prefix, weights):
    return {prefix + name: weight for name, weight in weights.items()}


def saved(path, content, **options):
    torch.save(content, path, **options)
    return path


def stored(workdir, field, which="best"):
    tensors = checkpoints.find(RunDir(workdir), which).tensors
    return {name.partition(".")[2]: t for name, t in tensors.items() if name.startswith(f"{field}.")}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("source [1]") / "run"
    runs.train(workdir, {"optim.ema_decay": 0.5, "optim.freeze": ("0",), "seed": 3})
    return workdir


FILES = {
    "plain": lambda w: w,
    "data parallel": lambda w: prefixed("module.", w),
    "compiled": lambda w: prefixed("_orig_mod.", w),
    "both": lambda w: prefixed("_orig_mod.module.", w),
    "a compiled part": lambda w: {name.replace("4.", "4._orig_mod."): t for name, t in w.items()},
    "a trainer's": lambda w: {
        "epoch": np.float64(3),
        "args": argparse.Namespace(lr=1),
        "model": w,
        "optimizer": {"state": {}},
    },
    "nested": lambda w: {"state_dict": prefixed("module.", w)},
    "parameters": lambda w: {n: nn.Parameter(t) if t.is_floating_point() else t for n, t in w.items()},
}


@pytest.mark.parametrize("form", FILES)
def test_a_state_dict_loads_however_it_was_wrapped(form, tmp_path):
    model, weights = mlp(batchnorm=True), trained()
    report = load_weights(model, saved(tmp_path / "weights.PTH", FILES[form](weights)))
    assert_same(model.state_dict(), weights)
    assert report.loaded
    assert ("Left aside: epoch, args, optimizer" in str(report)) == (form == "a trainer's")


def test_files_are_known_by_content_and_compiled_models_take_them(tmp_path):
    weights = trained()
    safetensors.torch.save_file(prefixed("module.", weights), tmp_path / "a.pth")
    saved(tmp_path / "b.safetensors", weights)
    for name in ("a.pth", "b.safetensors"):
        model = mlp(batchnorm=True)
        load_weights(nn.ModuleDict({"_orig_mod": model}), tmp_path / name)
        assert_same(model.state_dict(), weights)


def test_a_file_in_the_legacy_format_is_read_or_refused_with_advice(tmp_path):
    model, weights = mlp(batchnorm=True), trained()
    path = saved(tmp_path / "b.safetensors", weights, _use_new_zipfile_serialization=False)
    with read_if_torch_reads_the_legacy_format():
        load_weights(model, path)
        assert_same(model.state_dict(), weights)


def test_a_layer_that_is_called_module_keeps_its_name(tmp_path):
    source = nn.ModuleDict({"module": nn.Linear(2, 2), "head": nn.Linear(2, 2)}).state_dict()
    for prefix in ("", "module."):
        model = nn.ModuleDict({"module": nn.Linear(2, 2), "head": nn.Linear(2, 2)})
        load_weights(model, saved(tmp_path / "w.pth", prefixed(prefix, source)))
        assert_same(model.state_dict(), source)


def test_every_mismatch_is_named_and_nothing_is_loaded_until_it_is_excluded(tmp_path):
    model, weights = mlp(batchnorm=True), trained()
    extra = {f"old.{index}": torch.ones(1) for index in range(30)}
    content = {**weights, **extra, "4.weight": torch.ones(5, 8)}
    del content["4.bias"]
    path = saved(tmp_path / "w.pth", content)
    with pytest.raises(InputError) as refusal:
        load_weights(model, path)
    for text in ("Missing from it (1): 4.bias", "4.weight ([5, 8], not [3, 8])", *extra):
        assert text in str(refusal.value)
    with pytest.raises(InputError, match=r"old\.29"):
        load_weights(model, path, exclude=["4"])
    assert_same(model.state_dict(), mlp(batchnorm=True).state_dict())

    report = load_weights(model, path, exclude=["4", "old", "0.bias"])
    fresh = {name: mlp(batchnorm=True).state_dict()[name] for name in ("4.weight", "4.bias", "0.bias")}
    assert_same(dict(model.state_dict()), {**weights, **fresh})
    assert (report.missing, report.unused, report.excluded) == (["4.bias"], list(extra), ["0.bias"])
    assert all(name in str(report) for name in (*fresh, *extra))
    with pytest.raises(InputError, match="'hed' matches none"):
        load_weights(model, path, exclude=["4", "old", "hed"])
    with pytest.raises(InputError, match="leaves no weight"):
        load_weights(model, path, exclude="*")


@pytest.mark.parametrize(
    ("bias", "message"),
    [
        (torch.full((3,), 0.1, dtype=torch.float64), "float64 does not fit exactly in the model's float32"),
        (torch.ones(3, dtype=torch.int64), "int64 does not fit"),
        (torch.full((3,), torch.nan), "it holds NaN"),
        (torch.ones(1), r"\[1\], not \[3\]"),
        (torch.ones(3, device="meta"), "it is sparse, quantized or without data"),
    ],
)
def test_a_value_that_would_change_is_refused_by_name(bias, message, tmp_path):
    with pytest.raises(InputError, match=rf"4\.bias \({message}"):
        load_weights(mlp(batchnorm=True), saved(tmp_path / "w.pth", {**trained(), "4.bias": bias}))


def test_narrower_floats_are_widened_and_reported(tmp_path):
    model, weights = mlp(), mlp(seed=1).bfloat16().state_dict()
    assert "from bfloat16" in str(load_weights(model, saved(tmp_path / "w.pth", weights)))
    assert_same(model[4].weight, weights["4.weight"].float())


def test_tied_weights_need_one_name_and_must_agree(tmp_path):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    model.register_buffer("table", torch.ones(2), persistent=False)
    weight = torch.randn(3, 2)
    load_weights(model, saved(tmp_path / "w.pth", {"1.weight": weight}))
    assert_same(model[0].weight, weight)
    with pytest.raises(InputError, match=r"tied here, but 0\.weight and 1\.weight differ"):
        load_weights(model, saved(tmp_path / "w.pth", {"0.weight": weight, "1.weight": -weight}))


def test_renames_and_a_part_reach_weights_under_other_names(tmp_path):
    model, weights = mlp(), mlp(seed=1).state_dict()
    theirs = {name.replace("4.", "fc.").replace("0.", "body.0."): t for name, t in weights.items()}
    path = saved(tmp_path / "w.pth", {"model": mlp(seed=2).state_dict(), "teacher": {"state_dict": theirs}})
    load_weights(model, path, part="teacher", renames={"": "body", "4": "fc"})
    assert_same(model.state_dict(), weights)
    with pytest.raises(InputError, match=r"no part 'student'.*model, teacher"):
        load_weights(model, path, part="student")


def test_a_prefix_on_every_name_is_pointed_out(tmp_path):
    path = saved(tmp_path / "w.ckpt", {"state_dict": prefixed("model.", trained())})
    with pytest.raises(InputError, match=r"try renames=\{'': 'model'\}"):
        load_weights(mlp(batchnorm=True), path)
    assert len(load_weights(mlp(batchnorm=True), path, renames={"": "model"}).loaded) == 9


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_file_never_runs_code(tmp_path):
    for content in ({**trained(), "x": Marker(tmp_path / "ran")}, mlp()):
        with pytest.raises(InputError, match="holds more than weights"):
            load_weights(mlp(), saved(tmp_path / "w.pth", content))
    assert not (tmp_path / "ran").exists()


def test_what_is_no_weight_file_is_refused_plainly(tmp_path):
    whole = saved(tmp_path / "whole.pth", trained()).read_bytes()
    contents = {
        b"": "neither a safetensors file",
        b"<html>404</html>": "neither a safetensors file",
        b"version https://git-lfs.github.com/spec/v1\n": "Git LFS pointer",
        whole[: len(whole) // 2]: "is damaged",
        safetensors.torch.save(trained())[:-9]: "damaged safetensors file",
        saved(tmp_path / "list.pth", [torch.ones(1)]).read_bytes(): "holds a list",
    }
    for content, message in contents.items():
        (tmp_path / "w").write_bytes(content)
        with pytest.raises(InputError, match=message):
            load_weights(mlp(), tmp_path / "w")
    with pytest.raises(InputError, match=r"Name one of its files: list\.pth, whole\.pth"):
        load_weights(mlp(), tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        load_weights(mlp(), tmp_path / "absent")


def write_orbax(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    return path


class LinenState(train_state.TrainState):
    batch_stats: dict


def linen_train_state(state, path):
    variables = pipeline.to_flax(state, renames=RENAMES)
    with ocp.CheckpointManager(path) as manager:
        for step, content in ((9, jax.tree.map(lambda x: x * 0, variables)), (10, variables)):
            train = LinenState.create(apply_fn=None, tx=optax.adam(1.0), **content)
            items = ocp.args.Composite(state=ocp.args.StandardSave(train), meta=ocp.args.JsonSave({}))
            manager.save(step, args=items)
    return RENAMES


def linen_variables(state, path):
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(path, {"model": pipeline.to_flax(state), "key": jax.random.key(0), "title": "text"})


def nnx_model_and_optimizer(state, path):
    model = NnxNet(nnx.Rngs(0))
    nnx.update(model, pipeline.to_flax(state, nnx.state(model), renames=NNX_RENAMES))
    optimizer = nnx.Optimizer(model, optax.adam(1.0), wrt=nnx.Param)
    write_orbax(path, {"model": nnx.state(model), "optimizer": nnx.state(optimizer)})
    return NNX_RENAMES


def torch_layout(state, path):
    write_orbax(path, pipeline.to_jax(state))


@pytest.mark.parametrize("write", [linen_train_state, linen_variables, nnx_model_and_optimizer, torch_layout])
def test_an_orbax_checkpoint_from_jax_loads(write, tmp_path):
    state, model = net_state(steps=1, freeze=["position"]), Net()
    load_weights(model, tmp_path / "flax", renames=write(state, tmp_path / "flax"))
    expected = {**state.params, **state.buffers, **state.frozen}
    del expected["bn.num_batches_tracked"]
    assert_same({name: model.state_dict()[name] for name in expected}, expected)


def test_a_layer_with_a_wrappers_name_is_still_a_layer(tmp_path):
    source, model = (nn.ModuleDict({"net": nn.Linear(2, 2), "head": nn.Linear(2, 2)}) for _ in range(2))
    tree = pipeline.to_flax(pipeline.init_state(pipeline.Task(source, classify), optim.sgd(0.1)))["params"]
    load_weights(model, write_orbax(tmp_path / "flax", {"model": tree, "step": 3}))
    assert_same(model.state_dict(), source.state_dict())


def test_a_flax_checkpoint_that_does_not_fit_is_refused_by_name(tmp_path):
    path = write_orbax(tmp_path / "flax", pipeline.to_flax(net_state(), renames={"conv": "Conv_0"}))
    model = Net()
    model.attention = nn.MultiheadAttention(8, 4)
    message = (
        r"(?s)Flax's layout.*conv\.weight.*Conv_0\.kernel.*query\.kernel is \[8, 2, 4\], not \[8, 4, 2\]"
    )
    with pytest.raises(InputError, match=message):
        load_weights(model, path)
    (path / "manifest.ocdbt").unlink()
    with pytest.raises(InputError, match="is damaged"):
        load_weights(model, path)


def test_a_run_gives_its_best_weights_or_their_averages_and_its_frozen_ones(run):
    best = checkpoints.find(RunDir(run), "best").path
    frozen = building.build_task(runs.configured({"seed": 3}), pipeline.Request()).model[0]
    raw = {**stored(run, "params"), **stored(run, "buffers")}
    for path, part in ((run, ""), (best, ""), (best / "state", "ema")):
        model = mlp(batchnorm=True)
        load_weights(model, path, part=part)
        expected = {**(stored(run, "ema") if part else raw), **prefixed("0.", frozen.state_dict())}
        assert_same(dict(model.state_dict()), expected)


def test_a_damaged_checkpoint_of_ours_is_refused(run, tmp_path):
    best = checkpoints.find(RunDir(shutil.copytree(run, tmp_path / "copy")), "best").path
    (best / "meta" / "metadata").unlink()
    with pytest.raises(InputError, match="no readable meta"):
        load_weights(mlp(batchnorm=True), best)


def test_pretrained_weights_that_were_not_stored_must_be_the_same(tmp_path):
    task = pipeline.Task(mlp(), classify, freeze=["0"], pretrained=["0"])
    pipeline.save(tmp_path, pipeline.init_state(task, optim.sgd(0.1)))
    model = mlp(seed=1)
    with pytest.raises(InputError, match=r"0\.weight, 0\.bias \(the run used other pretrained weights"):
        load_weights(model, tmp_path)
    model[0] = mlp()[0]
    load_weights(model, tmp_path)
    assert_same(model.state_dict(), task.model.state_dict())


def labelled_task(classes, verbs):
    model = nn.Module()
    model.head = nn.Linear(2, len(classes))
    model.table = nn.Parameter(torch.randn(len(classes), len(classes), len(verbs)))
    model.register_buffer("prior", torch.randn(len(classes)))
    axes = {name: {0: "classes"} for name in ("head.weight", "head.bias", "prior")}
    return pipeline.Task(
        model,
        classify,
        assets={"classes": list(classes), "verbs": list(verbs)},
        label_axes={**axes, "table": {0: "classes", 1: "classes", -1: "verbs"}},
        statistics=["prior"],
    )


@pytest.mark.parametrize(("classes", "verbs"), [("cab", "vu"), ("cxa", "uv"), ("bxcay", "wu"), ("xy", "uv")])
def test_rows_follow_their_labels_and_statistics_are_recounted(classes, verbs, tmp_path):
    source, task = labelled_task("abc", "uv"), labelled_task(classes, verbs)
    weight_files.write(tmp_path / "w.safetensors", source.model.state_dict(), {"assets": source.assets})
    old, expected = source.model.state_dict(), {n: t.clone() for n, t in task.model.state_dict().items()}
    shared = [(classes.index(label), "abc".index(label)) for label in classes if label in "abc"]
    for ours, theirs in shared:
        for name in ["head.weight", "head.bias"] + (["prior"] if classes == "cab" else []):
            expected[name][ours] = old[name][theirs]
        for other_ours, other_theirs in shared:
            for verb in set(verbs) & set("uv"):
                entry = old["table"][theirs, other_theirs, "uv".index(verb)]
                expected["table"][ours, other_ours, verbs.index(verb)] = entry
    report = load_weights(task, tmp_path / "w.safetensors")
    assert_same(dict(task.model.state_dict()), expected)
    assert report.recounted == ([] if classes == "cab" else ["prior"])
    assert f"The classes: {len(shared)} carried over by name" in str(report)


def test_a_file_without_label_names_is_taken_in_order_or_refused(tmp_path):
    path = saved(tmp_path / "w.pth", labelled_task("abc", "uv").model.state_dict())
    assert "rows are taken in order" in str(load_weights(labelled_task("xyz", "uv"), path))
    with pytest.raises(InputError, match=r"head\.bias \(\[3\], not \[2\]\)"):
        load_weights(labelled_task("ab", "uv"), path)


def test_a_run_starts_from_the_weights_with_a_new_optimizer(run, tmp_path):
    settings = {"init_from": str(run), "optim.lr": 0.0, "optim.ema_decay": 0.9, "train.steps": 2}
    runs.train(tmp_path, settings)
    for field in ("params", "ema"):
        assert_same(stored(tmp_path, field)["4.weight"], stored(run, "params")["4.weight"])
    assert stored(tmp_path, "opt_state")["count"] == 2
    assert "Loaded 9 weights from" in (tmp_path / "log.txt").read_text()


def test_it_is_ignored_on_resume_even_when_the_file_is_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"init_from": "w.pth", "optim.freeze": ("0",), "train.steps": 4}
    saved(tmp_path / "w.pth", trained())
    runs.train(tmp_path / "whole", {**settings, "train.steps": 8})
    first = runs.train(None, settings)
    (tmp_path / "w.pth").unlink()
    assert runs.train(None, settings) == first
    (workdir,) = (tmp_path / "runs").iterdir()
    runs.train(workdir, {**settings, "train.steps": 8})
    assert_same(runs.last_tensors(workdir), runs.last_tensors(tmp_path / "whole"))


def test_eval_scores_weights_without_a_run(run, tmp_path):
    model = toy.build_task(toy.get_config(), pipeline.Request()).model
    load_weights(model, run, part="ema")
    path = saved(tmp_path / "w.pth", {"net": prefixed("body.", model.state_dict())})
    weights = [f"--config.init_from={path}", "--config.init_renames=:body"]
    assert cli.run(["--mode=eval", runs.TOY, *weights, "--split=test", f"--output={tmp_path / 'out'}"]) == 0
    scored, reported = (
        json.loads((folder / "results.json").read_text()) for folder in (tmp_path / "out", run)
    )
    assert scored["test"] == reported["test"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mode=eval"], "needs --workdir, or weights in --config.init_from"),
        (["--mode=eval", "--workdir={run}", "--config.init_from={run}"], "has no effect"),
        (["--mode=eval", "--config.init_from={run}", "--checkpoint=last"], "does not take --checkpoint"),
        (["--config.init_from=absent.pth"], "config.init_from: There are no weights at"),
        (["--config.init_from={run}", "--config.toy.batchnorm=false"], "Name these in config.init_exclude"),
        (["--config.init_from={run}", "--config.init_renames=4"], "config.init_renames must be like"),
        (["--config.init_from={run}", "--config.init_part=best"], "It has params and ema"),
        (["--config.init_exclude=4"], "no effect without config.init_from"),
    ],
)
def test_the_command_line_names_the_mistake_and_writes_nothing(
    arguments, message, run, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert cli.run([runs.TOY, *(argument.format(run=run) for argument in arguments)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
