"""Each process writes and reads its own rows, and the result is one Orbax tree."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import zlib

import orbax.checkpoint as ocp
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import pipeline
from pipeline import cli, optim
from pipeline.core import state_tree
from pipeline.core.raw import raw_bytes
from pipeline.run.processes import launch
from pipeline.run.store import arrays, checksums, orbax_io
from pipeline.run.store.rundir import RunDir
from tests.helpers import assert_close, assert_same, classify
from tests.runs import ROOT, TOY, flags, last_tensors, rows, run_ranks, start_ranks

COMPARABLE = {
    "model.dropout": 0.0,
    "optim.name": "adamw",
    "optim.eps": 1e-4,
    "optim.ema_decay": 0.9,
    "optim.freeze": "0",
    "optim.horizon": 12,
    "data.batch_size": 12,
    "train.eval_every_epochs": 0,
    "parallel.sync_batchnorm": True,
    "compile": "off",
}
WEIGHTS, MOMENTS = {"parallel.shard_weights": True}, {"parallel.shard_optimizer": True}


def command(workdir, steps, settings=None):
    return [TOY, f"--workdir={workdir}", *flags(COMPARABLE | {"train.steps": steps} | (settings or {}))]


def plain_orbax(checkpoint):
    """Each array's dtype, shape and bytes."""
    tree = state_tree.unnest(ocp.StandardCheckpointer().restore(checkpoint / "state"))
    return {name: (array.dtype.name, array.shape, array.tobytes()) for name, array in tree.items()}


def as_plain(tensors):
    return {
        name: (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), bytes(raw_bytes(tensor)))
        for name, tensor in tensors.items()
        if tensor.numel()
    }


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=3000), max_size=5))
def test_the_checksums_of_pieces_join_to_that_of_the_whole(pieces):
    spans = [{"array": (zlib.crc32(piece), len(piece))} for piece in pieces]
    assert checksums.joined(spans, "array") == zlib.crc32(b"".join(pieces))


def test_every_dtype_and_layout_opens_in_plain_orbax_in_many_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 64)
    values = torch.randn(13, 5, generator=torch.Generator().manual_seed(0))
    dtypes = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float64 complex64 float8_e4m3fn float8_e5m2"
    tensors = {f"as.{name}": (4 * values.abs()).to(getattr(torch, name)) for name in dtypes.split()}
    tensors |= {"turned": values.t(), "zeros": torch.zeros(9, 2, 3), "one": values[3, 2], "none": values[:0]}
    tensors |= {"odd names.it's é": values[0], "odd names.0": values[:, :1]}
    orbax_io.write(tmp_path / "1", tensors, {})
    assert plain_orbax(tmp_path / "1") == as_plain(tensors) == as_plain(orbax_io.read(tmp_path / "1")[0])


def test_training_and_resuming_import_neither_orbax_nor_jax(tmp_path):
    runs = [command(tmp_path, steps) for steps in (2, 4)]
    code = f"import sys; from pipeline import cli; print([cli.run(run) for run in {runs}], set(sys.modules))"
    output = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout
    assert "Resuming from step 2" in output
    assert "[0, 0] {" in output
    assert ["'tensorstore'" in output, "'orbax'" in output, "'jax'" in output] == [True, False, False]


def awkward_state(seed, group):
    """Of these rows, three processes hold 34, 34 and 32; 1, 1 and 0; and 1, 0 and 0."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 100), nn.Linear(100, 100), nn.Linear(100, 2), nn.Linear(2, 1))
    model.scale = nn.Parameter(torch.randn(()))
    task = pipeline.Task(model, classify, freeze=["0"])
    return pipeline.init_state(task, optim.adamw(0.1), seed, ema_decay=0.9, parallel=group)


def everything(state):
    state = pipeline.gather_state(state)
    return state_tree.named_tensors(state) | {f"frozen.{name}": w for name, w in state.frozen.items()}


def keep_arrays_out_of_the_index():
    """Even small arrays then stay in the files of the process that wrote them."""
    arrays._DATABASE["max_inline_value_bytes"] = 0


def save_and_restore(folder):
    """Restores one process's checkpoint in each layout and saves it again, counting the bytes read."""
    arrays.CHUNK_BYTES = 5000
    keep_arrays_out_of_the_index()
    launch.init_distributed("cpu")
    blocks, read = arrays.Reader.blocks, []

    def counting(*arguments):
        for block in blocks(*arguments):
            read.append(block.nbytes)
            yield block

    arrays.Reader.blocks = counting
    for layout in ("shard_weights", "shard_optimizer"):
        like, _ = awkward_state(1, pipeline.DataParallel.current(**{layout: True})), read.clear()
        state = pipeline.restore(folder / "alone", like)
        (folder / f"{layout}-read-{os.environ['RANK']}").write_text(str(sum(read)))
        pipeline.save(folder / layout, state)
    launch.leave()


def test_each_process_reads_and_writes_only_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 3000)
    state = awkward_state(0, pipeline.DataParallel())
    for moment in (*state.opt_state["mu"].values(), *state.opt_state["nu"].values(), *state.ema.values()):
        moment.uniform_()
    pipeline.save(tmp_path / "alone", state)
    run_ranks(tmp_path, 3, save_and_restore, tmp_path)

    expected = everything(state)
    size = sum(tensor.nbytes for tensor in expected.values())
    for layout in ("shard_weights", "shard_optimizer"):
        assert plain_orbax(tmp_path / layout) == as_plain(expected)
        assert orbax_io.read_meta(tmp_path / layout) == orbax_io.read_meta(tmp_path / "alone")
        like = awkward_state(2, pipeline.DataParallel())
        assert_same(everything(pipeline.restore(tmp_path / layout, like)), expected)
    for rank, folder in enumerate(["d", "ocdbt.process_1/d", "ocdbt.process_2/d"]):
        written = sum(path.stat().st_size for path in (tmp_path / "shard_weights/state" / folder).iterdir())
        assert 0.3 * size < written < 0.5 * size  # Rank 0 also has the index.
        assert 0.3 * size < int((tmp_path / f"shard_weights-read-{rank}").read_text()) < 0.4 * size


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("alone")
    assert cli.run(command(workdir, 12)) == 0
    return workdir


def in_turn(*commands):
    launch.init_distributed("cpu")
    launch.leave, leave = lambda: None, launch.leave
    statuses = [cli.run(arguments) for arguments in commands]
    leave()
    return max(statuses)


def test_a_run_moves_between_process_counts_and_kinds_of_sharding(tmp_path, alone):
    moved = tmp_path / "moved"
    mirror = {"checkpoint.mirror": tmp_path / "mirror"}
    run_ranks(tmp_path, 2, in_turn, command(moved, 2, WEIGHTS), command(moved, 4, MOMENTS | mirror))
    shutil.rmtree(moved)
    assert cli.run(command(moved, 6, mirror)) == 0
    assert (moved / "frozen/state/ocdbt.process_1").exists()
    shutil.rmtree(moved / "frozen")
    jobs = run_ranks(
        tmp_path, 3, in_turn, command(moved, 8, WEIGHTS), command(moved, 10), command(moved, 12, WEIGHTS)
    )
    assert "stored again" in jobs[0].output
    assert_close(last_tensors(moved), last_tensors(alone), atol=1e-5)
    assert plain_orbax(moved / "frozen") == plain_orbax(alone / "frozen")
    assert plain_orbax(moved / "checkpoints/12") == as_plain(last_tensors(moved))


def dying_in_the_third_save(arguments):
    """The process that VICTIM names is killed once its own rows are on the disk."""
    write, calls = arrays.write, itertools.count()

    def write_and_die(tree, parts, rank, size):
        spans = write(tree, parts, rank, size)
        if next(calls) == 3 and rank == int(os.environ["VICTIM"]):  # The first call writes frozen/.
            os.kill(os.getpid(), signal.SIGKILL)
        return spans

    arrays.write = write_and_die
    return cli.run(arguments)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_killed_during_a_save_loses_only_the_steps_since_the_last(tmp_path, alone, victim):
    run = RunDir(tmp_path / "run")
    arguments = command(run.path, 12, WEIGHTS | {"checkpoint.every": 3, "checkpoint.keep": 1})
    environments = {rank: {"VICTIM": str(victim)} for rank in range(2)}
    jobs = start_ranks(tmp_path, 2, dying_in_the_third_save, arguments, environments=environments)
    assert [jobs[victim].status(), jobs[1 - victim].status()] == [-signal.SIGKILL, 1]
    assert "another process ended" in jobs[1 - victim].output
    assert "Traceback" not in jobs[1 - victim].output
    assert run.steps() == [6]

    assert cli.run(arguments) == 0
    assert "Resuming from step 6" in run.log.read_text()
    assert [path.name for path in run.checkpoints.iterdir()] == ["12"]
    assert_close(last_tensors(run.path), last_tensors(alone), atol=1e-5)
    assert rows(run.path) == [pytest.approx(row, abs=1e-5) for row in rows(alone)]


def with_faults(folder):
    """After a first start on two processes, each later one meets another fault of rank 1's."""
    keep_arrays_out_of_the_index()
    group, _ = launch.init_distributed("cpu")
    launch.leave, leave = lambda: None, launch.leave
    run, settings, write = RunDir(folder / "run"), WEIGHTS | {"checkpoint.every": 2}, arrays.write

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    statuses = [cli.run(command(run.path, 4, settings))]
    arrays.write = full_disk if group.rank else write
    statuses.append(cli.run(command(run.path, 6, settings)))
    arrays.write = write
    assert run.steps() == [2, 4]

    # The processes take one relative path for two directories, as if they had no disk in common.
    os.chdir(folder / "elsewhere" if group.rank else folder)
    statuses += [cli.run(command("run", 6, settings)), cli.run(command("new", 6, settings))]
    assert not run.damaged.exists()
    torch.distributed.barrier()

    if group.rank:
        shutil.rmtree(run.checkpoint(4) / "state/ocdbt.process_1")
    statuses.append(cli.run(command(run.path, 12, settings)))
    leave()
    assert statuses == [0, 1, 1, 2, 0]


def test_a_fault_of_one_process_is_met_by_all_alike(tmp_path, alone):
    (tmp_path / "elsewhere").mkdir()
    output = run_ranks(tmp_path, 2, with_faults, tmp_path)[0].output
    for message in (
        "the disk is full",
        "another process cannot",
        "on a disk that all share",
        "Trying another",
    ):
        assert message in output
    assert [path.name for path in (tmp_path / "run/damaged").iterdir()] == ["4"]
    assert_close(last_tensors(tmp_path / "run"), last_tensors(alone), atol=1e-5)
