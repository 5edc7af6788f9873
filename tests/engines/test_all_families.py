"""The checks of histories and transcripts, under each of trl's templates that `make test` leaves out."""

import pytest
from agent.test_families import (
    FAMILIES,
    SOURCES,
    test_a_transcript_appends_what_the_template_would,  # noqa: F401
    test_all_of_a_history_is_written_and_its_texts_stay_text,  # noqa: F401
)


@pytest.fixture(params=[name for name in SOURCES if name not in FAMILIES])
def name(request):
    return request.param
