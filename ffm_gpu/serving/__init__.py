"""Score rows as they come, straight from a model file. See docs/serving.md.

scorer       `Scorer`; start here
requests     tell a raw row's form, and split the columns between a context and its candidates
records      encode a record, which is a dict of raw values, in one compiled call
cells        split a record's times and lists, and read its formatted numbers, before that call
recommender  takes the place of `requests` for the file of an `FFMRecommender`

`Scorer.predict` turns its row into an `EncodedRow`: raw values through `InputEncoder.encode_row`
and `RecordEncoder.encode`, and ids through `scoring.ranking.read_row`. The CPU backend's
`Server.score` then scores it. In the backends, a *record* is something else: a feature's weights.
"""
