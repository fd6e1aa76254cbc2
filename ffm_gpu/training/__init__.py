"""Train a model's state, on any backend. See docs/training.md.

fit            one fit from start to end: split the rows, plan, train, refit
loop           the epoch loop: averaging, validation, early stopping and divergence
schedule       each epoch's learning rate, penalty and batch size
training_data  checked rows, prepared for the backend, and the share that is held out
loaders        what the loop draws rows from: in memory, or streamed from disk
targets        statistics of the labels, and the scale of regression targets
callbacks      how a caller follows a fit and stops it
checkpoint     saving a run, and resuming it
growth         room for new ids
"""
