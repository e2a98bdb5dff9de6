"""One of the two processes of a job on 4 devices. It restores, and stores what it then has."""

import functools
import json
import sys

import jax
import numpy as np
from jax._src.lib import _jax
from jax.experimental import multihost_utils

from tests.peers.jax.process import bytes_read


def main(task, index):
    address = f"127.0.0.1:{task['port']}"
    # Gloo would listen on the host's own address, and JAX has no option for that.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.config.update("jax_num_cpu_devices", 2)
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, index, **options)
    # Importing Keras may start JAX, so it comes after the processes have met.
    from tests.peers.keras.job import Job, stack_variables  # isort: skip
    from reshard.adapter.keras_rs import restore_model
    from tests.support import cpu_sparsecore

    model = Job(4, 2, task["tables"]).model()
    # The first round also reads the modules that are imported on use.
    for _ in range(2):
        before = bytes_read()
        with cpu_sparsecore.tpu_formats():
            report = restore_model(model, task["source"], source_layouts=task["layouts"])
    facts = {"bytes_read": bytes_read() - before, "checked": report.checked}
    for slot, variable in stack_variables(model.embedding)["a_b_c"].items():
        facts[slot] = multihost_utils.process_allgather(variable.value, tiled=True)
    np.savez(f"{task['out']}/{index}.npz", kernel=model.head.kernel.numpy(), **facts)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
