"""Score rows with a model's state, on any backend.

datasets  scale a Dataset's rows, number their ids as the model does, and score them
ranking   read one row of ids, and rank candidates that are each joined to such a context
catalogues   rank the same candidates again and again, by matrix products
"""
