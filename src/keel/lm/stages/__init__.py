"""The stages that train a language model."""
