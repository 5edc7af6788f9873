"""Granite 4.0 350M, the smallest model here that was trained on tools."""

import pytest

GRANITE = "ibm-granite/granite-4.0-350m"


@pytest.fixture(scope="session")
def granite_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(GRANITE)


@pytest.fixture(scope="session")
def granite_model():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(GRANITE, dtype="float32").eval()
