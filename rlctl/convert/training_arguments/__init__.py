"""Converts transformers' `TrainingArguments`, which the commands of TRL and ms-swift extend.

A converter parses into `arguments.Arguments`, sets its own model, data and batch keys, and then calls
`convert` of `training`, `eval_and_logging` and `unmapped`, in this order.
"""
