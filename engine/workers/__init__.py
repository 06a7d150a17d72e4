"""The workers that hold a run's models, the Ray actors around them, and the driver's typed calls to them.

`rpc.py` and `group.py` are how the driver calls a worker. `interface.py` says what every worker does, and
the three kinds are `InferenceWorker`, `TrainWorker` and `ServerWorker`. The first two are made of `parts/`.
"""
