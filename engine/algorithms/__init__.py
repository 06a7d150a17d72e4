"""Training algorithms, each written in the verbs of `verbs.py`."""
