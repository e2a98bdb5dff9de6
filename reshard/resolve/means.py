from reshard.resolve.init_mean import with_means

__all__ = ["with_means"]
