"""Preparing a store in pieces, on many machines, in a shared folder or at a URL."""

from packhorse.preparing.api import prepare

__all__ = ["prepare"]
