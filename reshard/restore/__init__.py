"""Fills the shards of a running job from any checkpoint. Imports no framework."""
