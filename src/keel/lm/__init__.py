"""Language models: one loop of replaceable parts."""
