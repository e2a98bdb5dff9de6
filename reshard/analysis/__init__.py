"""Questions about a checkpoint: will it fit a slice, is it healthy, and what has changed?"""
