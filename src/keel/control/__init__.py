"""Control policies: any Gymnasium environment in, a checked and deployable policy out."""
