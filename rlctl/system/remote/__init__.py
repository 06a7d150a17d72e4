"""Remote storage through fsspec: its variables, its folders, and the cache of downloads."""
