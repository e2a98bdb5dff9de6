"""Generated from protos/ by tools/generate-protos."""
