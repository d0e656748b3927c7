"""Chooses the device, and joins the other processes that torchrun or srun started."""

import contextlib
import datetime
import os
import re
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from pipeline.core.errors import InputError, RunError, listed
from pipeline.core.parallel import DataParallel
from pipeline.run.processes import exchange

_LOST_PEER = re.compile(
    r"closed by peer|reset by peer|Broken pipe|Read error|remote process exited|ncclRemoteError"
    r"|[Tt]imed out|collective operation timeout|connectFullMesh failed"
)
_SHELLS = ("bash", "sh", "zsh", "csh", "tcsh", "fish")


@dataclass(frozen=True)
class Launch:
    """What a launcher's variables say about this process."""

    group: DataParallel = field(default_factory=DataParallel)
    local_rank: int = 0
    address: str = ""
    """Where to meet, as `init_process_group` takes it."""


def read_launch(environ: Mapping[str, str]) -> Launch:
    if "WORLD_SIZE" in environ and "RANK" in environ:
        group = DataParallel(int(environ["RANK"]), int(environ["WORLD_SIZE"]))
        return Launch(group, int(environ.get("LOCAL_RANK", 0)), "env://")
    # A batch script has SLURM_NTASKS too, but only srun gives its tasks a step.
    in_step = "SLURM_STEP_ID" in environ or "SLURM_STEP_NODELIST" in environ or "SLURM_JOB_ID" not in environ
    in_batch_script = not in_step and "SLURM_NODEID" in environ and "SLURM_SUBMIT_DIR" in environ
    size = int(environ.get("SLURM_STEP_NUM_TASKS") or environ.get("SLURM_NTASKS") or 1)
    if size == 1 or "SLURM_PROCID" not in environ or in_batch_script or _in_interactive_shell(environ):
        return Launch()
    lists = [environ.get(key) for key in ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")]
    host = environ.get("MASTER_ADDR") or first_host(next(filter(None, lists), ""))
    job, step = (int(environ.get(key, 0)) for key in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    port = environ.get("MASTER_PORT") or 20000 + (job * 31 + step) % 12000
    group = DataParallel(int(environ["SLURM_PROCID"]), size)
    return Launch(group, int(environ.get("SLURM_LOCALID", 0)), f"tcp://{host}:{port}")


def _in_interactive_shell(environ: Mapping[str, str]) -> bool:
    """`srun --pty bash` and `salloc` give a shell the variables of rank 0, but nobody will join it.

    An srun that is started in that shell passes SLURM_PTY_PORT on, but its tasks have no terminal.
    """
    if "SLURM_PTY_PORT" not in environ or environ["SLURM_PROCID"] != "0":
        return False
    first_step = environ.get("SLURM_JOB_NAME") in _SHELLS and environ.get("SLURM_STEP_ID", "0") == "0"
    return first_step or int(environ.get("SLURM_STEP_ID", 0)) >= 2**32 - 16 or any(map(os.isatty, range(3)))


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
    own = read_launch(os.environ).local_rank if count > 1 else 0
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

    Args:
        device: "auto", "cpu", "cuda" (this process's GPU) or "cuda:N".
        timeout_seconds: How long a process waits for another.
    """
    chosen, launch = choose_device(device), read_launch(os.environ)
    if launch.group.size > 1 and not dist.is_initialized():
        timeout = datetime.timedelta(seconds=timeout_seconds)
        try:
            store, rank, size = next(
                dist.rendezvous(launch.address, launch.group.rank, launch.group.size, timeout=timeout)
            )
            # torchrun's store outlives a restart, and still holds the addresses of the dead processes.
            store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
            backend = "nccl" if chosen.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        except (dist.DistError, ValueError) as error:
            raise RunError(
                f"Rank {launch.group.rank} of {launch.group.size} could not join at {launch.address}: "
                f"{str(error).splitlines()[0]}"
            ) from error
    group = DataParallel.current()
    if group.size > 1:
        exchange.host_group()
        if dist.get_backend() == "nccl" and chosen.type == "cuda":
            _require_own_gpus(group, chosen)
    return group, chosen


def _require_own_gpus(group: DataParallel, device: torch.device) -> None:
    gpus = exchange.gather(group, (socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)))
    if sharing := [rank for rank, gpu in enumerate(gpus) if gpus.count(gpu) > 1]:
        raise InputError(
            f"Ranks {listed(sharing)} would share a GPU, which NCCL does not allow. "
            "Start one process for each GPU, and leave config.device at auto."
        )


def leave() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
    exchange.forget_groups()


@contextlib.contextmanager
def explaining_lost_peers(group: DataParallel) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        text = " ".join(str(error).partition("Exception raised from")[0].split())[:600]
        if group.size == 1 or isinstance(error, RunError):
            raise
        # Opening a new group goes through rank 0's store, whose errors have types of their own.
        if not (isinstance(error, dist.DistStoreError | dist.DistNetworkError) or _LOST_PEER.search(text)):
            if "NCCL" in text:
                raise RunError(f"NCCL failed: {text}") from error
            raise
        late = re.search("imed out|timeout", text)
        how = "stopped answering within parallel.timeout_seconds" if late else "ended"
        raise RunError(
            f"Rank {group.rank} stops because another process {how}; that one's output has the cause. "
            f"The same command resumes from the last checkpoint.\ntorch reported: {text}"
        ) from error
