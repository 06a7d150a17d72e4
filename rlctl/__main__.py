"""Runs the command line, for `python -m rlctl`."""

from rlctl.cli.app import main

main()
