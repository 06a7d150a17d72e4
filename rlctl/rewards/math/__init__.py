"""The `math` reward: answer extraction, units and mathematical equality."""
