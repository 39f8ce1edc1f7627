"""Dealing a stream: its lanes, the ranks' turns, and the states that resume them."""
