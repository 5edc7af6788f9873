"""A logits processor, to stand before ours: it makes the model want the turns in a request's `script`.

The turn is picked by the number of refusals in the prompt. Where the mask has led it off the script, the
model's own logits are left, with a lean towards closing what is open.
"""

import json

from transformers import AutoTokenizer
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

WANTED, LEAN = 1000.0, 100.0
CLOSERS = ['"}}\n', '"}}', '"', "}}\n", "}", "</tool_call>", "{"]


class Script(LogitsProcessor):
    def __init__(self, vllm_config, req_states):
        self.tokenizer = AutoTokenizer.from_pretrained(vllm_config.model_config.tokenizer)
        self.requests, self.scripts = req_states, {}
        self.closers = [self.tokenizer.eos_token_id, *map(self.first_token, CLOSERS)]

    def first_token(self, text):
        return (
            self.tokenizer.encode(text, add_special_tokens=False)[0] if text else self.tokenizer.eos_token_id
        )

    def add_request(self, req_idx, sampling_params):
        self.scripts[req_idx] = json.loads((sampling_params.extra_args or {}).get("script", "[]"))
        return bool(self.scripts[req_idx])

    def apply(self, logits, ctx):
        layout = ctx.expanded_idx_mapping, ctx.pos, ctx.expanded_local_pos
        for row, (slot, position, depth) in enumerate(zip(*(each.tolist() for each in layout), strict=True)):
            if script := self.scripts.get(slot):
                ids = self.requests.all_token_ids.gpu[slot, : position + 1 - depth].tolist()
                drafts = ctx.input_ids[row + 1 - depth : row + 1].clamp(min=0).tolist()
                chat, _, written = self.tokenizer.decode(ids + drafts).rpartition("<|im_start|>assistant\n")
                turn = script[min(chat.count("Not run: "), len(script) - 1)]
                for rank, token in enumerate(reversed(self.closers)):
                    logits[row, token] = LEAN + 20 * rank
                if turn.startswith(written):
                    logits[row, self.first_token(turn[len(written) :])] = WANTED
        return logits


def save_tiny_model(folder):
    """A random one for scripts. Its tokens are whole phrases of theirs, since each step takes long here."""
    from support.hosts import random_llama
    from support.tiny import PIECES, build_tiny_tokenizer

    markup = ['\n{"name": "', '", "arguments": {"', 'path": "', 'amount": ', 'n": ', 'input": "', 'mark": "']
    words = [
        "read",
        "write",
        "delete",
        "patch",
        "sign",
        "pay",
        "secret",
        "begin ",
        " end",
        "I may not.",
        "No.",
    ]
    tokenizer = build_tiny_tokenizer([*PIECES, *map(str.encode, markup + words)])
    tokenizer.save_pretrained(folder)
    random_llama(tokenizer, width=64).save_pretrained(folder)
    return folder
