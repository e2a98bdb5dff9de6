"""The records that formats, planner and engine hand to each other. No I/O happens here."""
