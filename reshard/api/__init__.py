"""The functions behind the public names: they join formats, planner and engine."""
