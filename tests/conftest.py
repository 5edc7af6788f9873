"""Fixtures that every test may use. They are shared by the whole session: never change one."""

import os
from pathlib import Path

import pytest

# Before torch loads: with several test workers, its threads would only fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="session")
def data():
    """The folder of real catalogs, tokenizers and conformance cases, which is not part of the project."""
    if not os.environ.get("MASKDECODE_DATA"):
        pytest.skip("MASKDECODE_DATA is not set")
    folder = Path(os.environ["MASKDECODE_DATA"]).resolve()
    if not folder.is_dir():
        pytest.fail(f"MASKDECODE_DATA is {folder}, which is not a folder")
    return folder


@pytest.fixture(scope="session")
def tiny_tokenizer():
    from support.tiny import build_tiny_tokenizer

    return build_tiny_tokenizer()


@pytest.fixture(scope="session")
def smol_tokenizer():
    return load_tokenizer(SMOL)


@pytest.fixture(scope="session")
def qwen_tokenizer(data):
    return load_tokenizer(data / "tokenizers" / "qwen3")


@pytest.fixture(scope="session")
def mistral_tokenizer(data):
    return load_tokenizer(data / "tokenizers" / "mistral-v3")


@pytest.fixture(scope="session")
def smol_model():
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()
