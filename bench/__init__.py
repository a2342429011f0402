"""Rutile's benchmarks. Run `python3 -m bench --help` from the repository's root."""
