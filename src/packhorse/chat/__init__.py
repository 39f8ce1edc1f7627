"""Chats: from records to the tokens that are learned, and from those to batches with images."""
