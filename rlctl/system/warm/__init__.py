"""Warm processes: checks, drivers and workers are forked from a server that has imported torch already.

The process that would have done the work becomes a proxy (`proxy.py`). The proxy finds or starts the fork
server for its run's variables (`servers.py`), and sends its own arguments, variables and descriptors there.
The server (`server.py`) has imported the libraries (`libraries.py`) and none of rlctl. Its child takes on
what the proxy sent (`child.py`), and the proxy ends as the child does.
"""
