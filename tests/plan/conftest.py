from tests.engine.conftest import make_checkpoint, reads

__all__ = ["make_checkpoint", "reads"]
