"""Wire formats. Each is a description that the one machine and the one parser both follow."""

from maskdecode.formats.known import FORMATS, HERMES, LLAMA3, MISTRAL, MISTRAL_V13, QWEN_XML, format_named
from maskdecode.formats.record import Format, KeywordArguments, Markers, XmlArguments
from maskdecode.formats.spelling import ID_CHARACTER, ID_MEMBER, written_name
from maskdecode.formats.writing import write_calls

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

__all__ = [
    "FORMATS",
    "HERMES",
    "ID_CHARACTER",
    "ID_MEMBER",
    "LLAMA3",
    "MISTRAL",
    "MISTRAL_V13",
    "QWEN_XML",
    "THINK_CLOSE",
    "THINK_OPEN",
    "Format",
    "KeywordArguments",
    "Markers",
    "XmlArguments",
    "format_named",
    "write_calls",
    "written_name",
]
