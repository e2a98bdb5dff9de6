import os

import pytest

# Nothing here may look for a cloud's metadata server or for an accelerator.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", JAX_PLATFORMS="cpu", NO_GCE_CHECK="true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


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
