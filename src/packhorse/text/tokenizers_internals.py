"""The private attribute in which the wrappers of ``tokenizers`` keep their Tokenizer.

Classes such as ``ByteLevelBPETokenizer`` have no public way to it. If a release renames it, they are
called through their own ``encode``, which is slower, and their cached stores are not found.
"""

from typing import Any


def backend_of(tokenizer: Any) -> Any:
    """Return the Tokenizer in a wrapper of Transformers or ``tokenizers``, or the object itself."""
    return getattr(tokenizer, "backend_tokenizer", getattr(tokenizer, "_tokenizer", tokenizer))
