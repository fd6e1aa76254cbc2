"""Helpers that know nothing of FFM.

arrays        NumPy and CuPy behind one set of calls
atomic        replace a file in one step
fingerprints  digests that tell encoders apart
hashing       random numbers that every device draws alike
jit           `compiled`, the decorator for Numba with a safe cache
limits        the CPUs and the memory that this process may use
threads       run work on several threads
"""
