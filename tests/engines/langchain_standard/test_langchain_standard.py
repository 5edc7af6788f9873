"""LangChain's own tests for chat models, none overridden, on Granite."""

import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

from maskdecode.hosts.langchain import MaskedModel


class OnGranite:
    chat_model_class = MaskedModel
    supports_json_mode = True
    supports_model_override = False

    @pytest.fixture(autouse=True)
    def load(self, granite_model, granite_tokenizer):
        self.loaded = {"model": granite_model, "tokenizer": granite_tokenizer}

    @property
    def chat_model_params(self):
        return {**self.loaded, "max_new_tokens": 64, "finish": True}


class TestUnit(OnGranite, ChatModelUnitTests):
    pass


class TestIntegration(OnGranite, ChatModelIntegrationTests):
    pass
