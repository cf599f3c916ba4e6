"""Speed and memory of the real scripts, beside baselines. Start with `python -m benchmarks.run --help`."""
