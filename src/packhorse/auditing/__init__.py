"""Finding what is wrong with data or a loader, before a model is trained on it."""
