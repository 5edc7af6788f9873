"""Finishing in time, in the settings that `make test` leaves out."""

import pytest
from runtime.budget.test_finishing import test_every_schema_ends_in_time  # noqa: F401

SETTINGS = [("hermes", "declared"), ("mistral", "any"), ("mistral-v13", "any"), ("llama3", "any")]


@pytest.fixture(params=SETTINGS, ids="-".join)
def setting(request):
    return request.param
