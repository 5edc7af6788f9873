from functools import partial
from typing import Annotated

from pydantic import Field
from transformers.utils import get_json_schema

from maskdecode.spec.tools import read_tools


def forecast(city: str, unit: str = "c", days: int = 1):
    """Tells the weather.

    It may be wrong.

    Args:
        city (str): Where, as in
            example: Oslo.

        unit: The scale. (choices: ["c", "f"])
        days: How far ahead.

    Returns:
        A text.
    """


def test_an_args_block_is_read_as_transformers_does():
    (tool,), theirs = read_tools([forecast]), get_json_schema(forecast)["function"]
    assert tool.description == theirs["description"] == "Tells the weather.\n\nIt may be wrong."
    for key, schema in theirs["parameters"]["properties"].items():
        assert schema.items() <= tool.parameters["properties"][key].items()
    assert tool.enforced["properties"]["unit"]["enum"] == ["c", "f"]


def test_nothing_that_the_model_needs_is_lost():
    def send(key: str, text: Annotated[str, Field(description="Short.")], **options: int):
        """Sends.

        Args:
            key: The secret.
            text: What to say. (choices: any)
            **options: Limits.

        Note:
            It is slow.
        """

    (tool,) = read_tools([partial(send, key="k")])
    assert tool.description == "Sends.\n\n**options: Limits.\n\nNote:\n    It is slow."
    assert tool.parameters["properties"]["text"]["description"] == "Short. What to say. (choices: any)"
