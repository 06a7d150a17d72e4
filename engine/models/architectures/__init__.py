"""The model families that run on the native kernels, each described in one file.

The descriptions import no torch, because `rlctl check` estimates memory from them.
"""
