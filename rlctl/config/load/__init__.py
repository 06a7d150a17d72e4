"""Loading a recipe: TOML, `extends`, `--set` and sweeps."""
