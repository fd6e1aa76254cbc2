"""Checks and measurements that need a GPU. `python -m bench.gpu --help` lists them."""
