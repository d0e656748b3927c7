"""The peers' scripts, as their users would write them: python -m benchmarks.runs.peers ROUTE COMPILE SETTINGS

Each logs to TensorBoard, scores and saves after every `eval_every` steps, and prints its scores as JSON.
"""

import gc
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from benchmarks.runs.job import Job, Settings, user_job
from benchmarks.user_models import USER_MODELS


def script(job: Job, *, tuned: bool, compile: bool) -> list[float]:
    settings, params, optimizer = job.settings, job.params(), job.adamw(fused=tuned)
    forward: Any = torch.compile(job.module) if compile else job.module
    scores = []
    with SummaryWriter(settings.folder) as board:
        for step, batch in enumerate(itertools.islice(job.batches, settings.steps), 1):
            with job.autocast():
                loss = forward(batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(params, settings.clip_norm, foreach=tuned or None)
            optimizer.step()
            optimizer.zero_grad()
            if step % settings.log_every == 0:
                board.add_scalar("loss", loss.item(), step)
            if step % settings.eval_every == 0:
                scores.append(job.validate())
                board.add_scalar("val", scores[-1], step)
                torch.save([params, optimizer.state_dict()], Path(settings.folder) / f"{step}.pt")
    return scores


def accelerate(job: Job, compile: bool) -> list[float]:
    from accelerate import Accelerator

    settings, params, scores = job.settings, job.params(), []
    accelerator = Accelerator(
        cpu=settings.device == "cpu",
        mixed_precision=settings.precision.replace("fp32", "no"),
        dynamo_backend="inductor" if compile else "no",
        log_with="tensorboard",
        project_dir=settings.folder,
    )
    module, optimizer = accelerator.prepare(job.module, job.adamw(fused=True))
    accelerator.init_trackers("run")
    for step, batch in enumerate(itertools.islice(job.batches, settings.steps), 1):
        loss = module(batch)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(params, settings.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        if step % settings.log_every == 0:
            accelerator.log({"loss": loss.item()}, step)
        if step % settings.eval_every == 0:
            scores.append(job.validate())
            accelerator.log({"val": scores[-1]}, step)
            accelerator.save([params, optimizer.state_dict()], Path(settings.folder) / f"{step}.pt")
    accelerator.end_training()
    return scores


def main(route: str, compile: bool, settings: Settings) -> None:
    gc.freeze()  # As main.py does after its imports.
    if settings.model in USER_MODELS:
        job = user_job(settings)
    else:
        from benchmarks.runs.task_job import task_job

        job = task_job(settings, compile)
    if route == "lightning":
        from benchmarks.runs import lightning_peer

        scores = lightning_peer.train(job, compile)
    elif route == "accelerate":
        scores = accelerate(job, compile)
    else:
        scores = script(job, tuned=route == "tuned", compile=compile)
    job.validate(job.conclude)
    print(json.dumps(scores))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2] == "on", Settings(**json.loads(sys.argv[3])))
