"""Small real transformers models for the agent's tests: random ones, and ones nudged to follow a script."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def random_model(tokenizer, architecture="llama", **config):
    torch.manual_seed(0)
    defaults = {
        "vocab_size": len(tokenizer) + 7,  # padded, as real models are
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.3,
        "max_position_embeddings": 8192,
        "eos_token_id": tokenizer.eos_token_id,
    }
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **defaults | config)).eval()


def scripted_model(tokenizer, *turns, **config):
    """A random model that wants its nth assistant turn to be `turns[n]`, and the last of them ever after."""
    model, context = random_model(tokenizer, **config), []

    def nudge(module, args, kwargs, output):
        fed = kwargs["input_ids"][0].tolist()
        context[output[-1].get_seq_length() - len(fed) :] = fed
        for row, end in enumerate(range(len(context) - output.logits.shape[1] + 1, len(context) + 1)):
            _, *said = tokenizer.decode(context[:end]).split("<|im_start|>assistant\n")
            wanted = turns[min(len(said), len(turns)) - 1] + "<|im_end|>"
            if said and wanted.startswith(said[-1]) and wanted != said[-1]:
                output.logits[0, row, tokenizer.encode(wanted[len(said[-1]) :])[0]] += 30

    model.register_forward_hook(nudge, with_kwargs=True)
    return model


def record_inputs(model):
    """A list that gets the ids of each forward pass."""
    passes = []
    model.register_forward_pre_hook(
        lambda module, args, kwargs: passes.append(kwargs["input_ids"][0].tolist()), with_kwargs=True
    )
    return passes


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def tool(name, **properties):
    return {
        "name": name,
        "parameters": {"type": "object", "properties": properties, "required": [*properties]},
    }
