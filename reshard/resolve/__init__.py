"""Sources + Request -> Target: the one place for edits, matching, placement and steps."""
