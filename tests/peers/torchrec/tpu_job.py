"""TorchRec's real SparseCore collections, on Gloo ranks. Imports nothing of ours.

The collections ask for a TPU and for a compiled input preprocessor. They get the CPU and an empty
module, and so build, save and load as they do on a TPU, but cannot look anything up.
"""

import sys
import types
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.tensor as dt
import torchrec
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torchrec.experimental.torch_tpu import SparseCoreEmbeddingConfig, SparseCoreSavePlanner
from torchrec.experimental.torch_tpu.checkpoint import utils

_PREPROCESSOR = "torchrec.experimental.torch_tpu.datasets.pybind_input_preprocessing"
sys.modules[_PREPROCESSOR] = types.ModuleType(_PREPROCESSOR)

from torchrec.experimental.torch_tpu.modules import fused_embedding_modules as fused  # noqa: E402

OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.Adam}
_SLOTS = {"accumulators": "accumulators", "momenta": "momentums", "velocities": "velocities"}


class _Except:
    """A module with some of its attributes replaced."""

    def __init__(self, module, **replaced):
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


fused.torch = _Except(torch, device=lambda _: torch.device("cpu"))
fused.dt = _Except(dt, init_device_mesh=lambda _, shape: dt.init_device_mesh("cpu", shape))


@dataclass
class TpuJob:
    """Built on each rank: a collection at `ebc`, and a dense layer with an optimizer of its own."""

    shapes: dict
    """In the order in which the job lists its tables."""
    cores: int = 2
    optimizer: str = "adagrad"
    auto_stack: bool = True
    stacks: dict = field(default_factory=dict)
    """The `stack_table_name` of tables that have one."""
    mean: tuple = ()
    """The tables that pool by their mean."""
    sequence: int | None = None
    """With a length, the collection is an unpooled one."""
    batch: int = 16
    rate: float = 0.25

    def __post_init__(self):
        kind = fused.SparseCoreFusedEmbeddingBagCollection
        if self.sequence:
            kind = fused.SparseCoreFusedEmbeddingCollection
        self.ranks = dist.get_world_size() if dist.is_initialized() else 1
        self.model = torch.nn.Module()
        self.model.ebc = self.collection = kind(
            [self._config(name) for name in self.shapes],
            OPTIMIZERS[self.optimizer],
            {"lr": self.rate},
            batch_size=self.batch,
            global_device_count=self.ranks,
            num_sc_per_device=self.cores,
            auto_stack=self.auto_stack,
        )
        self.model.dense = torch.nn.Linear(3, 2)
        self.dense_optimizer = torch.optim.Adam(self.model.dense.parameters())

    def _config(self, name):
        rows, width = self.shapes[name]
        table = {"name": name, "num_embeddings": rows, "embedding_dim": width}
        if self.sequence:
            config = torchrec.EmbeddingConfig(**table, feature_names=[name])
        else:
            pooling = torchrec.PoolingType.MEAN if name in self.mean else torchrec.PoolingType.SUM
            config = torchrec.EmbeddingBagConfig(**table, feature_names=[name], pooling=pooling)
        return SparseCoreEmbeddingConfig(
            config, max_seq_len=self.sequence, stack_table_name=self.stacks.get(name)
        )

    def state(self):
        return {
            "model": self.model.state_dict(),
            "optim": self.collection.fused_optimizer.state_dict(),
            "dense_optim": get_optimizer_state_dict(self.model, self.dense_optimizer),
        }

    def save(self, path, marker="full", state=None, **options):
        """`marker` is full, bare or none."""
        configs = self.collection.stacked_configs if marker == "full" else None
        planner = None if marker == "none" else SparseCoreSavePlanner(self.cores, configs)
        dcp.save(state or self.state(), checkpoint_id=path, planner=planner, **options)

    def _stacks(self):
        for config in self.collection.stacked_configs:
            yield config, "parameters", self.collection.table_weights[config.stack_name]
            for slot, attribute in _SLOTS.items():
                if config.stack_name in (held := getattr(self.collection, attribute)):
                    yield config, slot, held[config.stack_name]

    @torch.no_grad()
    def fill(self, values):
        """Takes {table: {slot: array}}, and gives the dense layer and its optimizer a history."""
        for config, slot, tensor in self._stacks():
            tables = {t.name: torch.from_numpy(values[t.name][slot]) for t in config.tables}
            whole = utils.stack_and_shard_global_tensor(tables, config, self.ranks * self.cores)
            if isinstance(tensor, dt.DTensor):
                tensor.to_local().copy_(whole.chunk(self.ranks)[dist.get_rank()])
            else:
                tensor.copy_(whole)
        for parameter in self.model.dense.parameters():
            parameter.copy_(torch.arange(parameter.numel()).reshape(parameter.shape) + 0.5)
            parameter.grad = parameter * 2
        self.dense_optimizer.step()
        self.dense_optimizer.zero_grad()
        return self

    @torch.no_grad()
    def values(self):
        values = {}
        for config, slot, tensor in self._stacks():
            whole = tensor.full_tensor() if isinstance(tensor, dt.DTensor) else tensor
            tables = utils.unstack_and_unshard_global_tensor(whole, config, self.ranks * self.cores)
            for name, cells in tables.items():
                values.setdefault(name, {})[slot] = cells.detach().numpy().copy()
        return values
