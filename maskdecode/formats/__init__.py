"""Wire formats. Each is a description that the one machine and the one parser both follow."""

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
