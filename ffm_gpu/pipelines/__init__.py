"""Models with their encoders: what the estimators, the command line and Dask all hold and fit.

pipeline   a model with its encoder and its classes
fitting    the one way from labelled rows to a pipeline
tables     its part for raw rows: the encoder and the classes
ordering   the order of its rows in time, and the latest ones, to validate on
searching  its search, with progress, checkpoints and Ctrl-C
effects    what each value of a column adds to the score
params     an estimator's parameters, and their defaults
inputs     `X`, `y`, `sample_weight` and `eval_set` in any of their forms
labels     classes, and labels as numbers
offsets    an offset as a number, an array or a column
"""
