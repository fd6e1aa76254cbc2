"""A fitted encoder as the first part of an ONNX graph. See docs/interchange.md.

export   choose each column's input, and put the graph together; start here
text     strings as ids and numbers, however they are spelled
times    a time's day, month, weekday and hour
ids      numbers as ids, and ids as features
fields   the entries of categories, numbers, lists, vectors, joins and crosses

An *id* is the int64 that `utils.hashing.mix` turns into a value's key: an integer itself, a
fraction's bits, or a word's hash. The graph can so look a number up without hashing it.

A runtime spends more on starting a node than on one row's arithmetic. So all columns of a kind go
through the same nodes, as a tensor of the shape (n_rows, n_columns, 1).
"""
