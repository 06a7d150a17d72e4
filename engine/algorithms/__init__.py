"""Training algorithms. Each subclasses `base.Algorithm`, and calls the workers through `context.py`."""
