"""Choose hyperparameters by trial fits. See docs/training.md.

trials          the one search, given a fit, a measure and a table of steps; start here
strategy        those three for the estimators
samples         the rows that their trials train and validate on, where they are encoded already
table_sample    the same for raw tables, whose encoding is searched too
join_proposals  propose the joins that are worth a trial

A search only gives parameters. The model is then fitted with them as any other is.
"""
