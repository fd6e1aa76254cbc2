"""Export a model as an ONNX graph, on entries or on raw columns. See docs/interchange.md.

graph        builds graphs from expressions like NumPy's, and writes them
scores       the scoring formula, which is all of a graph on entries
raw_inputs   chooses each column's input, and puts a graph on raw columns together from:
strings      strings as ids and numbers, however they are spelled
dates        a time's day, month, weekday and hour
entries      the entries of categories, numbers, lists, vectors, joins and crosses

An *id* is the int64 that `utils.hashing.mix` turns into a value's key: an integer itself, a
fraction's bits, or a word's hash. The graph can so look a number up without hashing it.

A runtime spends more on starting a node than on one row's arithmetic. So all columns of a kind go
through the same nodes, as a tensor of the shape (n_rows, n_columns, 1).
"""
