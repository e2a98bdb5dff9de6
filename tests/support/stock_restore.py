"""Restores checkpoints in a process that has none of our code loaded."""

import pickle
import subprocess
import sys
from pathlib import Path


def restore_all(cases, folder):
    """From {name: (job, prefix, built)} to {name: the restored values, or the error's text}."""
    exchange = folder / "exchange.pickle"
    exchange.write_bytes(pickle.dumps(cases))
    subprocess.run(
        [sys.executable, "-m", __name__, exchange], check=True, cwd=Path(__file__).parents[2]
    )
    return pickle.loads(exchange.read_bytes())


if __name__ == "__main__":
    sys.modules["reshard"] = None
    exchange, results = Path(sys.argv[1]), {}
    for name, (job, prefix, built) in pickle.loads(exchange.read_bytes()).items():
        try:
            results[name] = job.restore(prefix, built)
        except Exception as error:
            results[name] = repr(error)
    exchange.write_bytes(pickle.dumps(results))
