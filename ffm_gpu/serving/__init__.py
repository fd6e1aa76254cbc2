"""Score requests as they come. See docs/serving.md.

scorer            `Scorer`: a model file, mapped into memory
columns           an estimator's columns, shared out between a context and its candidates
records, cells    raw values to entries: the encoder's work, done a record at a time
requests          encoded ids to entries
ranking           one context against many candidates, on any backend
"""
