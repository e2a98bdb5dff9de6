"""The strings by which TensorFlow names slices and devices."""

from __future__ import annotations

from collections.abc import Sequence

from reshard.adapter.tensorflow.internals import tf


def slice_spec(shape: Sequence[int], rows: range) -> str:
    return f"{shape[0]} {shape[1]} {rows.start},{len(rows)}:0,{shape[1]}"


def host_of(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return str(spec.replace(device_type="CPU", device_index=0).to_string())


def are_remote(devices: Sequence[str]) -> bool:
    """Whether any of them belongs to another process, as on a pod."""
    if not (devices and tf.executing_eagerly()):
        return False
    with tf.device(None):
        here = host_of(tf.constant(0).device)
    return any(host_of(device) != here for device in devices)
