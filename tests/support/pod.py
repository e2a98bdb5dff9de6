"""Real gRPC workers that run only TensorFlow's server. It listens on every interface, so they start
only in a network namespace that has nothing but loopback: see `tools/on-loopback`."""

import os
import socket
import subprocess
import sys
from pathlib import Path

CHIPS_PER_WORKER = 6
_SERVER = """
import os, sys, tensorflow as tf
config = tf.compat.v1.ConfigProto(device_count={"CPU": int(sys.argv[1]) + 1})
cluster = {"worker": sys.argv[3:]}
server = tf.distribute.Server(cluster, task_index=int(sys.argv[2]), config=config)
sys.stdin.read()
os._exit(0)
"""


def connect(workers=3):
    """Connects this process to them as their coordinator, and gives their process ids.

    They end when this process does, and no sooner: TensorFlow waits for them as it exits.
    """
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("Run this under tools/on-loopback.")
    addresses = [f"127.0.0.1:{2222 + task}" for task in range(workers)]
    command = [sys.executable, "-c", _SERVER, str(CHIPS_PER_WORKER)]
    lifeline, _ = os.pipe()
    servers = [
        subprocess.Popen([*command, str(task), *addresses], stdin=lifeline)
        for task in range(workers)
    ]
    import tensorflow as tf

    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": addresses}))
    return [server.pid for server in servers]


def bytes_read(pid):
    """From files. What sockets carry is not counted."""
    return int(Path(f"/proc/{pid}/io").read_text().split()[1])


def bytes_on_sockets(pid):
    """Sent and received on the connections that a process has open."""
    return on_sockets(pid, "bytes_sent") + on_sockets(pid, "bytes_received")


def on_sockets(pid, counter):
    """The sum of one of the counters that `ss` shows, over a process's open connections."""
    listing = subprocess.check_output(
        ["ss", "--tcp", "--info", "--processes", "--oneline"], text=True
    )
    fields = (
        word for line in listing.splitlines() if f"pid={pid}," in line for word in line.split()
    )
    return sum(int(word.partition(":")[2]) for word in fields if word.startswith(f"{counter}:"))
