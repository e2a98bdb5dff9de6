import os
import sys

import pytest

# Nothing here may look for a cloud's metadata server or for an accelerator.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", JAX_PLATFORMS="cpu", NO_GCE_CHECK="true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The command wraps its messages at this width, which pytest-xdist passes to its workers.
os.environ.pop("COLUMNS", None)
# Without cached bytecode, each of the many child processes would compile its framework again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

pytest_plugins = ["tests.support.stores", "tests.support.proxy"]


@pytest.fixture
def cli(capsys):
    """Runs the command in this process. Gives its status, standard output and standard error."""
    from reshard.cli.main import main

    def run(*words):
        capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A real checkpoint of the default Job, which no test may change, and its values."""
    from tests.support.tf_job import Job

    prefix = tmp_path_factory.mktemp("saved") / "ckpt-7"
    return prefix, Job().save(prefix)
