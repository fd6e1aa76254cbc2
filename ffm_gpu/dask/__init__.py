"""Train and score one model on the workers of a Dask cluster. See docs/dask.md.

Each worker holds a shard of the weights (`backends/shards.py`) and sees every row. It runs the one
epoch loop, on a backend that adds the shards' scores up between the two halves of each step.

On the client:

    calls       `fit`, `partial_fit`, `predict` and `load`, for an FFM or an estimator
    estimators  their part for estimators
    model       `ShardedFFM`
    shards      its weights, and what they are made from
    growing     the weights of a larger model, made from those
    crew        the workers: one task on each for a job, and what the client does meanwhile
    deliveries  rows on their way to the workers
    frames      those of a Dask DataFrame

On each worker:

    member      what outlasts a job, and the session that a job runs in
    links       messages to and from the other workers
    jobs        to fit, to score, or only to take up the weights
    placing     which weights lie where, and moving them
    tables      whole tables, read from shards or drawn from a seed a block at a time
    backend     the sum of the scores
    checkpoint  one file for all shards
"""

try:
    import distributed  # noqa: F401
except ImportError as error:
    raise ImportError("ffm_gpu.dask needs Dask; install ffm_gpu with the extra dask.") from error

from ffm_gpu.dask.calls import fit, load, partial_fit, predict
from ffm_gpu.dask.model import ShardedFFM

__all__ = ["ShardedFFM", "fit", "load", "partial_fit", "predict"]
