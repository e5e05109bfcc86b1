"""Pure functions of arrays and tensors, for any domain."""
