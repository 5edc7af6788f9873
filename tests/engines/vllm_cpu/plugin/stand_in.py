"""A vLLM plugin that lets the makers' CUDA wheel serve on a CPU, for which it has no compiled kernels.

Attention and the final draw of a token are replaced by plain torch. The server, scheduler, prefix cache,
model runner and the rest of the sampler stay vLLM's own, with their Triton kernels interpreted.
"""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention


def install():
    from triton.runtime.interpreter import InterpreterBuilder, InterpreterOptions, interpreter_builder
    from vllm import _cpu_ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.platforms.cpu import CpuPlatform

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = store
    _cpu_ops.cpu_attention_with_kv_cache = attend
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False  # so ranks talk through gloo
    # The worker calls this once it is safe to import the sampler.
    CpuPlatform.register_triton_kernel_overrides = staticmethod(replace_the_draw)
    interpreter_builder.options = InterpreterOptions(sanitize_overflow=False)  # as when compiled, and faster
    InterpreterBuilder.create_masked_load = with_boolean_mask(InterpreterBuilder.create_masked_load, 1)
    InterpreterBuilder.create_masked_store = with_boolean_mask(InterpreterBuilder.create_masked_store, 2)


def store(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """A cache is [blocks, heads, places in a block, width]. A slot of -1 is padding."""
    (tokens,) = torch.where(slot_mapping[: len(key)] >= 0)
    slots, block_size = slot_mapping[tokens], key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = new[tokens]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    bounds, block_size = query_start_loc.tolist(), key_cache.shape[2]
    for first, last, length, blocks in zip(bounds, bounds[1:], seq_lens.tolist(), block_table, strict=False):
        used = blocks[: math.ceil(length / block_size)].long()
        keys, values = (
            cache[used].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (key_cache, value_cache)
        )
        visible = torch.arange(length) <= torch.arange(length - (last - first), length)[:, None]
        inputs = query[first:last].transpose(0, 1)[None], keys, values
        mixed = scaled_dot_product_attention(*inputs, attn_mask=visible, scale=scale, enable_gqa=True)
        output[first:last] = mixed[0].transpose(0, 1).reshape_as(output[first:last])


def replace_the_draw():
    """Interpreted, vLLM's kernel would take most of each step."""
    from vllm.v1.worker.gpu.sample import sampler

    def draw(logits, slots, temperature, seed, pos, apply_temperature, **_):
        heat = temperature[slots][:, None]
        noise = -torch.empty_like(logits).exponential_().log()
        return (logits + noise * (heat if apply_temperature else heat > 0)).argmax(1)

    sampler.gumbel_sample = draw


def with_boolean_mask(method, position):
    """The interpreter makes integers of `scalar & tensor`, and then refuses them as a mask."""
    from triton.runtime.interpreter import TensorHandle

    def call(builder, *arguments, **options):
        arguments, mask = list(arguments), arguments[position]
        arguments[position] = TensorHandle(mask.data.astype(bool), mask.dtype)
        return method(builder, *arguments, **options)

    return call
