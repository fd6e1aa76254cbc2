"""Models with their encoders: what the estimators, the command line and Dask all hold and fit.

fit_pipeline  the one way from labelled rows to a pipeline; start here
call          what its caller passes beside the rows: parameters, an earlier model, and hooks
source        labelled rows in any form, as blocks; and a pipeline's measures on them
labels        labels, weights and offsets as numbers, and the classes
table_rows    the passes over raw rows: for the classes, the encoder and the order in time
searching     a fit's search, with progress, checkpoints and Ctrl-C
pipeline      a model with its encoder and its classes
effects       what each value of a column adds to the score
"""
