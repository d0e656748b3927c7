"""A timm classifier with mixup, on a folder of pictures for each class. It needs torchmetrics.

python main.py --config=docs/examples/tasks/classifier.py --config.data.root=PICTURES --workdir=RUN
python main.py --config=docs/examples/tasks/classifier.py --mode=predict --data=NEW_PICTURES --workdir=RUN
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
import torchmetrics
from ml_collections import ConfigDict
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import default_collate
from torchvision.datasets.folder import IMG_EXTENSIONS, ImageFolder, default_loader

import pipeline
from pipeline.configs.base import get_config as base_config

METRICS = {"accuracy": torchmetrics.Accuracy, "auroc": torchmetrics.AUROC}


@dataclass
class Pictures:
    files: list[tuple[str, int]]
    transform: Callable[[Any], Tensor]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path, label = self.files[index]
        return {"pixels": self.transform(default_loader(path)), "label": label, "path": path}


def build_task(config: ConfigDict, request: pipeline.Request) -> pipeline.Task:
    root = Path(request.data or config.data.root)
    classes = request.assets["classes"] if request.assets else ImageFolder(root / "train").classes
    pretrained = config.model.pretrained and not request.assets
    model = timm.create_model(config.model.name, pretrained=pretrained, num_classes=len(classes))
    settings = timm.data.resolve_data_config({"img_size": config.model.image_size}, model=model)

    def pictures(files: list[tuple[str, int]], training: bool = False) -> Pictures:
        return Pictures(files, timm.data.create_transform(**settings, is_training=training))

    def labelled(name: str) -> Pictures:
        files = ImageFolder.make_dataset(root / name, {c: i for i, c in enumerate(classes)}, IMG_EXTENSIONS)
        return pictures(files, training=name == "train")

    def mixup(examples: list[dict[str, Any]]) -> dict[str, Any]:
        batch, share = default_collate(examples), torch.distributions.Beta(0.2, 0.2).sample()
        targets = F.one_hot(batch["label"], len(classes)).float()
        return {
            "pixels": batch["pixels"].lerp(batch["pixels"].flip(0), share),
            "label": targets.lerp(targets.flip(0), share),
        }

    splits = {}
    if request.mode == "predict":
        splits["predict"] = pictures(
            [(str(p), 0) for p in sorted(root.rglob("*")) if p.suffix.lower() in IMG_EXTENSIONS]
        )
    elif request.mode != "export":
        splits = {name: labelled(name) for name in ("train", "val")}
    return pipeline.Task(
        model=model,
        loss_fn=lambda model, batch: F.cross_entropy(model(batch["pixels"]), batch["label"]),
        splits=splits,
        collate_fn=mixup,
        eval_collate_fn=default_collate,
        eval_fn=lambda model, batch: model(batch["pixels"]).softmax(1),
        metrics={name: metric("multiclass", num_classes=len(classes)) for name, metric in METRICS.items()},
        metric_inputs_fn=lambda batch, probabilities: (probabilities, batch["label"]),
        predict_fn=lambda examples, probabilities: [
            {"id": example["path"], "class": classes[row.argmax()], "probability": row.max()}
            for example, row in zip(examples, probabilities, strict=True)
        ],
        assets={"classes": classes},
        data_files=[path for split in splits.values() for path, _ in split.files],
    )


def get_config() -> ConfigDict:
    config = base_config()
    config.task = build_task
    config.model.update(name="resnet18.a1_in1k", pretrained=True, image_size=224)
    config.train.epochs = 5.0
    config.optim.update(lr=1e-3, weight_decay=0.05, schedule="one_cycle")
    config.monitor.update(metric="accuracy", mode="max")
    return config
