"""The one place where functions of tensors are traced and compiled."""
