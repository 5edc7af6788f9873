"""A real transformers tokenizer, small enough to read and to check token by token."""

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

# Beside the 256 single bytes. Most of these cross a boundary between two parts of a call.
PIECES = [
    *(
        b'{"',
        b'"}',
        b'"}}\n',
        b"}}\n",
        b"}}",
        b"{}",
        b'": "',
        b'": ',
        b'":',
        b'":"',
        b'": {"',
        b'", "',
        b'",',
    ),
    *(b', "', b", ", b' "', b'""', b'["', b'"]', b"[]", b"],", b"\n\n", b"\n{", b">\n", b"\n</", b"</"),
    *(b"name", b"arguments", b"tool", b"_call", b"think", b"parameter", b"function", b"assistant", b"user"),
    *(
        b"browser",
        b"_open",
        b"get",
        b"_file",
        b"path",
        b"true",
        b"false",
        b"null",
        b"e-",
        b"10",
        b".5",
        b"-1",
    ),
    *(b"\\n", b'\\"', b"\\\\", b"\\u", b"00", b"d83d", b" the"),
    *("é".encode(), "€".encode()[:2], "😀".encode()[:2], "😀".encode()[2:], "é".encode()[1:] + b'"'),
]

CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]

CHAT_TEMPLATE = """
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- if system or tools %}
    {{- '<|im_start|>system\n' ~ system }}
    {%- for tool in tools or [] %}{{ '\n' ~ tool | tojson }}{% endfor %}
    {%- if tools %}{{ '\nCall as <tool_call>\n{"name": ..., "arguments": ...}\n</tool_call>' }}{% endif %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages if message.role != 'system' %}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
        {{- call.function.arguments | tojson ~ '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}
""".strip()


def build_tiny_tokenizer(pieces=PIECES, *, control=CONTROL, tags=TAGS, chat_template=CHAT_TEMPLATE):
    """Ids 0 to 255 are the bytes; `pieces`, `control` and `tags` follow. The longest piece wins."""
    spellings = [bytes([byte]) for byte in range(256)] + list(pieces)
    stand_ins = iter(sorted(c for c in pre_tokenizers.ByteLevel.alphabet() if ord(c) > 255))
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    words = ["".join(letters[byte] for byte in spelling) for spelling in spellings]

    # Cutting the text into whole pieces first spares the vocabulary the halves that merges would need.
    longest_first = sorted(words[256:], key=len, reverse=True)
    cutter = "|".join([*("".join(f"\\x{{{ord(c):x}}}" for c in word) for word in longest_first), "."])
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            pre_tokenizers.Split(Regex(cutter), "isolated"),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(control))
    backend.add_tokens([AddedToken(tag, normalized=False, special=False) for tag in tags])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=control[0], eos_token=control[-1], chat_template=chat_template
    )
