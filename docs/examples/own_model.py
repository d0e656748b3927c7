"""Your own model and Dataset: python docs/examples/own_model.py"""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import pipeline


class Rings(Dataset):
    def __init__(self, size: int) -> None:
        self.points = torch.randn(size, 2)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"x": self.points[index], "y": (self.points[index].norm() > 1.2).long()}


def loss_fn(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"])


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
task = pipeline.Task(model, loss_fn, eval_fn=lambda model, batch: model(batch["x"]).argmax(1))
state = pipeline.init_state(task, pipeline.optim.adamw(0.02, clip_norm=1.0), seed=0)
step = pipeline.jit(pipeline.train_step, donate=True, compile=False)  # compile=True pays on long runs.

for batch in DataLoader(Rings(8192), batch_size=64, shuffle=True):
    state, metrics = step(state, batch)

test = next(iter(DataLoader(Rings(1000), batch_size=1000)))
accuracy = (pipeline.eval_step(state, test) == test["y"]).float().mean()
print(f"loss {metrics['loss']:.3f}, test accuracy {accuracy:.3f}")
