"""The parts that the native workers are composed of, with one job each."""
