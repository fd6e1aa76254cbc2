"""Recommend items from a log of positives alone. See docs/recommending.md.

estimator        `FFMRecommender`; start here
fit_recommender  from raw tables to a trained model, with the search and with growth
softmax          the sampled softmax, as a loader and a step of the one epoch loop
estimates        the weights that are not learnt by steps: popularity, a start, and new ids'
retriever        a model's vectors, best items and measures, for the estimator and `Scorer`
fold_in          the vectors of users who come with a history, without training
id_tables        tables and lists of ids in any form, and their ids, weights and times
log              the interactions, by the numbers of their users and items
sides            the ids and the columns of users and items, and the features that they become
products         sums of vectors and the best of their products, on the host or on a GPU

The model is a plain FFM with two fields, one for each *side*: a *query*, which is a user in a
context, and an item. A feature's vector toward its own field is zero, and the only linear weights
are the items' log popularity. So a score is that weight plus the product of two sums of vectors.
"""
