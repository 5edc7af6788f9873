"""Writes the tests' GGUF files into the environment, with the converter that comes with llama.cpp."""

import importlib.resources
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

FOLDER = Path(sys.prefix, "gguf")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Like many in real files, it leaves the first token to llama.cpp.
MISTRAL_TEMPLATE = (
    "{% if tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'user' %}[INST] {{ message.content }}[/INST]"
    "{% elif message.tool_calls %}[TOOL_CALLS] [{% for call in message.tool_calls %}"
    "{{ call.function | tojson }}{{ '' if loop.last else ', ' }}{% endfor %}]</s>"
    "{% else %} {{ message.content }}</s>{% endif %}{% endfor %}"
)

_SIZES = {"vocab_size": 32768, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.3}
_ATTENTION = _SIZES | {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
RANDOM_MODELS = {
    "mistral": _ATTENTION,
    "gemma2": _ATTENTION | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16},
    "mamba": _SIZES,
}


def sentencepiece_file():
    return importlib.resources.files("mistral_common") / "data" / "mistral_instruct_tokenizer_240323.model.v3"


def convert(folder, name, precision):
    """In this process, since the converter is slow to import."""
    converter = str(Path(sys.prefix, "bin", "convert_hf_to_gguf.py"))
    sys.argv = [converter, str(folder), "--outtype", precision, "--outfile", str(FOLDER / f"{name}.gguf")]
    runpy.run_path(converter, run_name="__main__")


def main():
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoModelForCausalLM

    FOLDER.mkdir(exist_ok=True)
    for name, sizes in RANDOM_MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            config = AutoConfig.for_model(name, bos_token_id=1, eos_token_id=2, **sizes)
            AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            shutil.copy(sentencepiece_file(), Path(folder, "tokenizer.model"))
            Path(folder, "tokenizer_config.json").write_text(json.dumps({"chat_template": MISTRAL_TEMPLATE}))
            convert(folder, name, "f32")
    convert(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "*.safetensors"]), "smollm2", "q8_0")


if __name__ == "__main__":
    main()
