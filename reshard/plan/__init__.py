"""Source + edits + target -> a frozen, picklable plan. Refuses what cannot be done. No I/O."""
