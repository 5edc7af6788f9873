"""What the text of a token says of its job."""

import re
from collections.abc import Iterable

END_OF_TURN = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eom|>",
    "<|end_of_text|>",
    "<end_of_turn>",
)

# For tokenizers that do not say which of their tokens begin and end a sequence.
USUAL_BOS = ("<|begin_of_text|>", "<s>", "<bos>", "<｜begin▁of▁sentence｜>", "<|startoftext|>")
USUAL_EOS = ("</s>", "<eos>", "<｜end▁of▁sentence｜>")

# The `special` flag is not enough to go by: Qwen's <|fim_pad|> and <tool_response> do not have it.
CONTROL = re.compile(
    r"<[|｜].+[|｜]>|</?tool_(response|result)s?>|<(pad|unk|mask|/?s|unused\d+|(start|end)_of_turn)>"
    r"|\[(PAD\d*|/?(INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_RESULTS))\]"
)
TAG = re.compile(r"</?[\w:]*(tool|think|function|arg_)[\w:]*>|\[/?[A-Z_]+\]")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern whose one group is the longest of `texts` that matches. Of no texts, it never matches."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")
