"""The model in TorchRec. It runs in its own environment, and imports nothing of ours."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import torchrec
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from tests.peers.dense import dlrm

OPTIMIZERS = {
    "adam": lambda weights: torch.optim.Adam(weights, dlrm.RATE, eps=dlrm.EPSILON),
    "adagrad": lambda weights: adagrad(weights, dlrm.RATE),
    "momentum": lambda weights: torch.optim.SGD(weights, dlrm.RATE, momentum=0.9),
}


def adagrad(weights, rate):
    return torch.optim.Adagrad(weights, rate, initial_accumulator_value=0.1, eps=dlrm.EPSILON)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.ebc = torchrec.EmbeddingBagCollection(
            [
                torchrec.EmbeddingBagConfig(
                    name=f"t_{name}", num_embeddings=rows, embedding_dim=width, feature_names=[name]
                )
                for name, (rows, width) in dlrm.TABLES.items()
            ]
        )
        self.place, self.bottom = nn.Embedding(dlrm.PLACES, 8), nn.Linear(dlrm.FEATURES, 8)
        self.mix, self.norm = nn.Linear(dlrm.MIXED, dlrm.HIDDEN), nn.LayerNorm(dlrm.HIDDEN)
        self.hidden = nn.ModuleList(nn.Linear(dlrm.HIDDEN, dlrm.HIDDEN) for _ in range(2))
        self.stats, self.head = nn.BatchNorm1d(8), nn.Linear(dlrm.HIDDEN, 1)

    def forward(self, ids, places, features):
        values = torch.cat([torch.tensor(each).flatten() for each in ids.values()])
        lengths = torch.full((len(values) // 2,), 2, dtype=torch.int32)
        pooled = self.ebc(torchrec.KeyedJaggedTensor.from_lengths_sync(list(ids), values, lengths))
        others = (
            self.place(torch.tensor(places)),
            self.stats(self.bottom(torch.tensor(features)).tanh()),
        )
        x = self.norm(self.mix(torch.cat([pooled.values(), *others], dim=1)))
        for layer in self.hidden:
            x = torch.tanh(layer(x))
        return self.head(x)[:, 0]


class Job:
    def __init__(self, optimizer, seed):
        torch.manual_seed(seed)
        self.model = Model()
        weights = [each for name, each in self.model.named_parameters() if "ebc" not in name]
        self.parts = {
            "model": self.model,
            "optimizer": OPTIMIZERS[optimizer](weights),
            "sparse_optimizer": adagrad(self.model.ebc.parameters(), dlrm.TABLE_RATE),
        }
        self.step = 0
        self.optimizers = [self.parts["optimizer"], self.parts["sparse_optimizer"]]

    def train(self, steps):
        losses = []
        for *inputs, labels in map(dlrm.batch, steps):
            self.model.train().zero_grad()
            loss = ((self.model(*inputs) - torch.tensor(labels)) ** 2).mean()
            loss.backward()
            for optimizer in self.optimizers:
                optimizer.step()
            losses.append(loss.item())
            self.step += 1
        return losses

    def predict(self):
        return self.model.eval()(*dlrm.batch(99)[:3]).tolist()

    def save(self, path):
        """Saves a distributed checkpoint, which names the state, and a file, which numbers it."""
        model, optimizer = get_state_dict(self.model, self.optimizers)
        dcp.save({"model": model, "optimizer": optimizer, "step": self.step}, checkpoint_id=path)
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        torch.save(parts | {"step": self.step}, f"{path}.pt")

    def load(self, path):
        if path.suffix == ".pt":
            state = torch.load(path)
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
        else:
            model, optimizer = get_state_dict(self.model, self.optimizers)
            state = {"model": model, "optimizer": optimizer, "step": 0}
            dcp.load(state, checkpoint_id=path)
        self.step = state["step"]
        return self


def start(folder):
    """Saves each job after its first steps, and a fresh one. Returns what they do if they stay."""
    found = {}
    for optimizer in dlrm.OPTIMIZERS:
        job, fresh = Job(optimizer, seed=0), Job(optimizer, seed=1)
        fresh.train([50])
        fresh.save(folder / f"fresh_{optimizer}")
        losses = [job.train(dlrm.steps(0))]
        job.save(folder / optimizer)
        predictions = job.predict()
        losses += [job.train(dlrm.steps(leg)) for leg in (1, 2, 3)]
        found[optimizer] = {"losses": losses, "predictions": predictions}
    return found


def resume(tasks):
    """Returns the predictions of each checkpoint, and its losses in the last steps."""
    jobs = {name: Job(optimizer, 2).load(Path(path)) for name, (optimizer, path) in tasks.items()}
    return {
        name: {"step": job.step, "predictions": job.predict(), "losses": job.train(dlrm.steps(3))}
        for name, job in jobs.items()
    }


if __name__ == "__main__":
    action, argument, output = sys.argv[1:]
    result = start(Path(argument)) if action == "start" else resume(json.loads(argument))
    Path(output).write_text(json.dumps(result))
