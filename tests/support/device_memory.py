"""Measures JAX's live arrays, since a CPU device keeps no statistics of its memory."""

import collections
import gc
from unittest import mock

import jax


def peak_while_placing(work):
    """Returns the bytes on the last device that `work` puts an array on: those before the work,
    and the most after any of its `device_put`s."""
    gc.collect()
    put, before, peaks, devices = jax.device_put, _bytes_by_device(), collections.Counter(), []

    def measured(*arguments, **keywords):
        nonlocal peaks
        placed = put(*arguments, **keywords)
        peaks |= _bytes_by_device()
        devices.extend(device for leaf in jax.tree.leaves(placed) for device in leaf.devices())
        return placed

    with mock.patch.object(jax, "device_put", measured):
        work()
    last = max(devices, key=lambda device: device.id)
    return before[last], peaks[last]


def _bytes_by_device():
    """An array and its shards are both live, so each buffer counts once, by its address."""
    shards = [shard for array in jax.live_arrays() for shard in array.addressable_shards]
    matrices = [shard for shard in shards if shard.data.ndim == 2]
    sizes = {(s.device, s.data.unsafe_buffer_pointer()): s.data.nbytes for s in matrices}
    totals = collections.Counter()
    for (device, _), size in sizes.items():
        totals[device] += size
    return totals
