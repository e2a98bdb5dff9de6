"""Files with a token on each line: reading them as people save them, and matching two."""
