"""The benchmarks: one module per subject, each with a `run(bench)`."""
