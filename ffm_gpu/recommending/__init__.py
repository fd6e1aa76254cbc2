"""Recommend items from a log of positives alone. See docs/recommending.md.

estimator        `FFMRecommender`; start here
fit_recommender  from raw tables to a trained model, with the search
log              reads a log's tables as the numbers of users and items, with weights and times
sides            the ids and the columns of users and items, and the features that they become
softmax          trains the weights: a start, a sampled softmax in the one epoch loop, new ids'
retriever        a trained model's vectors, best items and measures, for the estimator and `Scorer`
fold_in          the vectors of users who come with a history, without training
products         sparse rows, sums of their vectors and the best products, on the host or on a GPU

The model is a plain FFM with two fields, one for each *side*: a *query*, which is a user in a
context, and an item. A feature's vector toward its own field is zero, and the only linear weights
are the items' log popularity. So a score is that weight plus the product of two sums of vectors.
"""
