"""Converts transformers' `TrainingArguments`, which the commands of TRL and ms-swift extend.

A converter finds its command with `commands`, parses it into `arguments.Arguments`, and sets its own model,
data and batch keys. It then calls `convert` of `training`, `eval_and_logging` and `unmapped`, in this order.
ms-swift also extends TRL's trainers, whose rules are in `adapters`, `generation`, `losses` and `rewards`.
"""
