"""A format for each way in which model families write arguments, and whole turns in them."""

from maskdecode.formats import FORMATS
from maskdecode.formats.record import Format, KeywordArguments, XmlArguments
from maskdecode.formats.writing import write_calls


def _tagged(name, middle, xml):
    return Format(name, "<tool_call>", "", "", middle, "", "<tool_call>", xml=xml)


def _called(name, middle, keywords, **options):
    return Format(
        name, "<tool_call>", "[", "", middle, "", ", ", "]</tool_call>", keywords=keywords, **options
    )


_TYPES = ('true">', *['false">'] * 5)
SYNTAXES = [
    *(FORMATS[name] for name in ("hermes", "qwen-xml", "mistral", "mistral-v13", "llama3")),
    _tagged("elements", "", XmlArguments("<key>", "</key><value>", "</value>", "</tool_call>")),
    _tagged("typed", ">\n", XmlArguments('<p name="', '" string="', "</p>\n", "</tool_call>", types=_TYPES)),
    _called("python", "(", KeywordArguments(quote="'", python=True)),
    _called("raw-python", "(", KeywordArguments(escaped=False, python=True)),
    _called(
        "nested", "{", KeywordArguments(":", "}", quote='<|"|>', escaped=False, nested=True), compact=True
    ),
]


def turn_in(format, *calls):
    """Each call is a name and arguments."""
    return write_calls(format, [(name, arguments, "a1b2c3d4e") for name, arguments in calls])
