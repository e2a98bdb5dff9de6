"""One of the two processes of a job on 4 devices. It restores, and stores its own shards."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from reshard.adapter.jax import restore_checkpoint
from tests.peers.jax.job import Job, stacks_of
from tests.support import cpu_sparsecore


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def main(task, index):
    address = f"127.0.0.1:{task['port']}"
    jax.config.update("jax_num_cpu_devices", 2)
    # Gloo would listen on the host's own address, and a restore needs no collective.
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    job = Job(4, 2, task["tables"], stacks={})
    everywhere = jax.sharding.NamedSharding(job.mesh(), jax.sharding.PartitionSpec())

    def abstract(leaf):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=everywhere)

    for number, source in [(0, task["sources"][0]), *enumerate(task["sources"])]:
        # The first round also reads the modules that are imported on use.
        model, optimizer = nnx.eval_shape(job.build)
        for node in (model, optimizer):
            nnx.update(node, jax.tree.map(abstract, nnx.state(node)))
        before = bytes_read()
        with cpu_sparsecore.tpu_formats(), jax.set_mesh(job.mesh()):
            report = restore_checkpoint(source, model, optimizer, memory="16MiB")
        facts = {"bytes_read": bytes_read() - before, "checked": report.checked}
        facts["kernel"] = model.dense.kernel.get_value().addressable_data(0)
        shards = [
            np.concatenate([shard.data for shard in array.addressable_shards])
            for array in jax.tree.leaves(stacks_of(model))
        ]
        np.savez(f"{task['out']}/{number}-{index}.npz", *shards, **facts)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
