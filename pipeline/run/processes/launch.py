"""Chooses the device, and joins the other processes that torchrun or srun started."""

import contextlib
import datetime
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist

from pipeline.core.errors import InputError, RunError
from pipeline.core.parallel import DataParallel
from pipeline.run.processes.team import host_group

_LOST_PEER = re.compile(r"closed by peer|reset by peer|Broken pipe|Timed out|timed out|Read error|NCCL")


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    address: str = ""
    """Where to meet, as `init_process_group` takes it."""


def find_placement(environ: Mapping[str, str]) -> Placement:
    if "WORLD_SIZE" in environ and "RANK" in environ:
        return Placement(
            int(environ["RANK"]), int(environ["WORLD_SIZE"]), int(environ.get("LOCAL_RANK", 0)), "env://"
        )
    # A batch script has SLURM_NTASKS too, but only srun gives its tasks a step.
    in_step = "SLURM_STEP_ID" in environ or "SLURM_STEP_NODELIST" in environ or "SLURM_JOB_ID" not in environ
    in_batch_script = not in_step and "SLURM_NODEID" in environ and "SLURM_SUBMIT_DIR" in environ
    size = int(environ.get("SLURM_STEP_NUM_TASKS") or environ.get("SLURM_NTASKS") or 1)
    if size == 1 or "SLURM_PROCID" not in environ or in_batch_script:
        return Placement()
    lists = [environ.get(key) for key in ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")]
    host = environ.get("MASTER_ADDR") or first_host(next(filter(None, lists), ""))
    job, step = (int(environ.get(key, 0)) for key in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    port = environ.get("MASTER_PORT") or 20000 + (job * 31 + step) % 12000
    return Placement(
        int(environ["SLURM_PROCID"]), size, int(environ.get("SLURM_LOCALID", 0)), f"tcp://{host}:{port}"
    )


def first_host(nodelist: str) -> str:
    """The first name in SLURM's compressed form: "gpu[03-05,09],cpu1" -> "gpu03"."""
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]
    if not host:
        raise InputError("SLURM's variables name no node. Set MASTER_ADDR to the host of rank 0.")
    return host


def choose_device(name: str) -> torch.device:
    """ "auto", "cpu", "cuda" (this process's GPU) or "cuda:N"."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise InputError(f"config.device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    # SLURM may show each task only its own GPU.
    own = find_placement(os.environ).local_rank if count > 1 else 0
    index = int(name.partition(":")[2] or own)
    if index >= count:
        raise InputError(
            f"config.device={name} needs GPU {index}, but torch sees {count}. Use --config.device=cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def init_distributed(
    device: str = "auto", timeout_seconds: float = 600.0
) -> tuple[DataParallel, torch.device]:
    """Joins the processes that torchrun or srun started: NCCL on GPUs, Gloo on the CPU.

    Returns this process's place and device. Alone, or already joined, it starts nothing.
    """
    chosen, placement = choose_device(device), find_placement(os.environ)
    if placement.size > 1 and not dist.is_initialized():
        timeout = datetime.timedelta(seconds=timeout_seconds)
        try:
            store, rank, size = next(
                dist.rendezvous(placement.address, placement.rank, placement.size, timeout=timeout)
            )
            # torchrun's store outlives a restart, and still holds the addresses of the dead processes.
            store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
            backend = "nccl" if chosen.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        except (dist.DistError, ValueError) as error:
            raise RunError(
                f"Rank {placement.rank} of {placement.size} could not join at {placement.address}: "
                f"{str(error).splitlines()[0]}"
            ) from error
    group = DataParallel.current()
    if group.size > 1:
        host_group()
    return group, chosen


def leave() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


@contextlib.contextmanager
def explaining_lost_peers(group: DataParallel) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if group.size == 1 or isinstance(error, RunError) or not _LOST_PEER.search(str(error)):
            raise
        how = "stopped answering within parallel.timeout_seconds" if "imed out" in str(error) else "ended"
        raise RunError(
            f"Rank {group.rank} stops because another process {how}; that one's output has the cause. "
            "The same command resumes from the last checkpoint."
        ) from error
