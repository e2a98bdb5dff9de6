"""The folders of torchsnapshot."""
