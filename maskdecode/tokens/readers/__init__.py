"""One module for each kind of tokenizer. None imports its library before it is given such a tokenizer.

A reader has three functions of a tokenizer: `fits` says whether it is of this kind, `read` returns its
`Contents`, and `edition` is a cheap value that changes whenever those would.
"""

from types import ModuleType
from typing import Any

from maskdecode.errors import TokenizerError
from maskdecode.tokens.readers import llama_cpp, mistral, tiktoken, tokenizers, transformers
from maskdecode.tokens.readers.contents import tokenizer_name

READERS = (transformers, tokenizers, tiktoken, mistral, llama_cpp)


def reader_of(tokenizer: Any) -> ModuleType:
    for reader in READERS:
        if reader.fits(tokenizer):
            return reader
    raise TokenizerError(
        f"Cannot read {tokenizer_name(tokenizer)} as exact bytes. Pass AutoTokenizer.from_pretrained(...) "
        "with the `tokenizers` backend, a processor's `.tokenizer`, a tokenizers.Tokenizer, a "
        "tiktoken.Encoding, a mistral-common tokenizer or a llama_cpp.Llama. For any other, pass the bytes "
        "of its tokens as a maskdecode.Vocabulary."
    )
