"""Everything that touches a model: the driver, its workers and the algorithms."""
