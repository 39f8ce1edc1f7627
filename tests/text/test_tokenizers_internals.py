import tokenizers

from packhorse.text.tokenizers_internals import backend_of


def test_the_tokenizer_within_a_wrapper_is_found():
    backend = backend_of(tokenizers.ByteLevelBPETokenizer())
    assert isinstance(backend, tokenizers.Tokenizer)
    assert backend_of(backend) is backend
