"""The sandbox, which runs code that a model wrote. `service.py` is its entry point."""
