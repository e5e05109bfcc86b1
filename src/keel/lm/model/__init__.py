"""Stock `transformers` models, run over a prefix tree."""
