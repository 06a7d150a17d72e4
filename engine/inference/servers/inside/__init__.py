"""The only folder of rlctl that a server can import from. Nothing here may import rlctl."""
