"""Benchmarks of ffm_gpu against its peers. Run `python -m bench --help`."""
