"""Numbers to numbers: what is in every batch, decided without reading any data.

Everything here is integer arithmetic, so the result is the same on every machine. Stored loader
states depend on it: a change to any result needs a new ``VERSION``, with the old one kept working.
"""

VERSION = 1
