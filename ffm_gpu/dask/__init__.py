"""Train and score one model on the workers of a Dask cluster. See docs/gpu.md.

Each worker holds a shard of the weights (`backends/shards.py`) and sees every row. It runs the
usual `training.fit`, on a backend that sums the shards' scores in the middle of each step.

A fit goes down this list. On the client:

    api           `fit` makes a `ShardedFFM` of the model, trains that, and gathers it
    estimators    the same for an estimator, through `fit_pipeline`
    sharded_ffm   `ShardedFFM.run_fit` makes the job, and calls the callbacks as it reports
    group         `WorkerGroup.run` starts the job on each worker, and answers its messages
    partitions    Dask DataFrames, and rows on their way to the workers

On each worker:

    worker        `run_job`, its context and its backend, and what outlasts a job
    jobs          a fit and a scoring, the shard that each needs, and the one checkpoint
    sharding      a worker's shard, and the ways to shard a model
    communicator  messages to and from the other workers
"""

try:
    import distributed  # noqa: F401
except ImportError as error:
    raise ImportError("ffm_gpu.dask needs Dask; install ffm_gpu with the extra dask.") from error

from ffm_gpu.dask.api import fit, load, partial_fit, predict
from ffm_gpu.dask.sharded_ffm import ShardedFFM

__all__ = ["ShardedFFM", "fit", "load", "partial_fit", "predict"]
