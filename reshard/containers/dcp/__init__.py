"""The folders of torch.distributed.checkpoint."""

METADATA = ".metadata"
SUFFIX = ".distcp"
