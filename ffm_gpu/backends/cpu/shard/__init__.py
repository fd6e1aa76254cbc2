"""A row's score and gradient in one shard of a model; `backends/shards.py` says what that is.

    batches     a copy of each batch
    pools       the shard's geometry, and a row's entries summed by field
    tiles       the terms between fields, for vectors that divide a cache line
    pairs       the same, pair by pair, for longer vectors and thin rows
    scoring     a row's part of the score
    bookings    each entry's slot, settled ahead of the rows
    learning    the gradient, given the whole score

Slots, updates and threads are those of a whole model.
"""
