"""How a model writes its calls, as a record that the machine and the parser both follow."""

from maskdecode.formats.known import FORMATS, HERMES, format_named
from maskdecode.formats.record import Format, KeywordArguments, Markers, XmlArguments
from maskdecode.formats.spelling import ID_MEMBER, written_name
from maskdecode.formats.writing import write_calls

__all__ = [
    "FORMATS",
    "HERMES",
    "ID_MEMBER",
    "Format",
    "KeywordArguments",
    "Markers",
    "XmlArguments",
    "format_named",
    "write_calls",
    "written_name",
]
