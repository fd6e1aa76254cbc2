"""Score rows as they come, straight from a model file. See docs/serving.md.

scorer       `Scorer`; start here
requests     tell a raw row's form, and split the columns between a context and its candidates
recommender  takes the place of `requests` for the file of an `FFMRecommender`

`Scorer.predict` turns its row into an `EncodedRow`: raw values through `InputEncoder.encode_row`
and `encoding.records`, and ids through `scoring.ranking.read_row`. The CPU backend's
`Server.score` then scores it. In the backends, a *record* is something else: a feature's weights.
"""
