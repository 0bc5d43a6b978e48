"""rawcuda beside its peers, in one run: `python -m tools.benchmark`."""
