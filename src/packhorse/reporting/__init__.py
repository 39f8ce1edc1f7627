"""Pictures and pages of what a model will be fed."""
