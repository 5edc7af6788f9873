"""The mask and `parse` beside pydantic's and zod's own verdicts, for each common type on every value."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import uuid
import zoneinfo
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field
from support.schemas import compile_quietly, errors, guide_for, passes
from typing_extensions import TypeAliasType, TypedDict

HERE = pathlib.Path(__file__).parent
VALUES = json.loads((HERE / "values.json").read_bytes())
ZOD = json.loads((HERE / "zod" / "verdicts.json").read_bytes())


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    a: int


class Nested(BaseModel, extra="forbid"):
    inner: int = Field(validation_alias=AliasPath("a", "b"))


class Second(BaseModel, extra="forbid"):
    item: int = Field(validation_alias=AliasChoices(AliasPath("a", 1), AliasPath("x", "y")))


class Ascending(BaseModel, extra="forbid"):
    a: int
    b: int = 0

    @pydantic.model_validator(mode="after")
    def _in_order(self):
        assert self.a < self.b
        return self


class Pair(NamedTuple):
    count: int
    label: str = ""


@pydantic.with_config(extra="forbid")
class Sparse(TypedDict, total=False):
    a: int
    b: int


Price = pydantic.condecimal(ge=0, decimal_places=2)
Switches = dict[bool, int]


def matching(pattern, **options):
    return Annotated[str, Field(pattern=pattern, **options)]


def tagged(tag, kind):
    return Annotated[kind, pydantic.Tag(tag)]


# The mask alone agrees with these,
MASKED = [
    *(Any, None, bool, int, float, str, bytes, int | None, int | str, Literal["a", 15, None], Level, Access),
    *(
        pydantic.PositiveInt,
        pydantic.conint(multiple_of=3),
        pydantic.confloat(gt=0, lt=1),
        pydantic.JsonValue,
    ),
    *(pydantic.constr(min_length=2, max_length=4), pydantic.SecretStr, pathlib.Path),
    *map(matching, (r"^\w+$", r"^\d+$", r"^[^\W\d_]+$", r"\A\S+\z", r"^(?P<x>.)$", r"^[\w.]+@\w+\.com$")),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
    *(pydantic.NaiveDatetime, pydantic.AwareDatetime, decimal.Decimal, uuid.UUID, pydantic.UUID4),
    *(pydantic.HttpUrl, pydantic.FileUrl, pydantic.EmailStr, ipaddress.IPv4Address, pydantic.IPvAnyAddress),
    *(list[int], tuple[int, str], tuple[int, ...], collections.deque[int], Pair, Sparse, Nested, Second),
    *(dict[str, int], dict[int, int], dict[float, int], Switches, dict[Level, int]),
    *(dict[Literal["a", "b"], int], dict[datetime.date, int], dict[matching("^a"), int]),
    Annotated[Cat | Dog, Field(discriminator="kind")],
    TypeAliasType("Id", pydantic.UUID4),
]
# and it leaves some of what these refuse to `call.errors`.
JUDGED = [
    *map(
        matching,
        (r"\bb", r"(?i)^abc$", r"^[a-z&&[^b]]+$", re.compile("^abc$", re.I), re.compile(r"^(?!a)\w+$")),
    ),
    *(pydantic.PastDatetime, Price, fractions.Fraction, re.Pattern),
    *(pydantic.AnyUrl, pydantic.PostgresDsn, pydantic.Base64Str, pydantic.Json[int], pydantic.ByteSize),
    *(ipaddress.IPv4Network, zoneinfo.ZoneInfo, Ascending),
    Annotated[int, pydantic.AfterValidator(lambda n: 6 // n), Field(gt=2)],
    Annotated[
        tagged("small", pydantic.conint(le=2)) | tagged("large", pydantic.conint(ge=0)),
        pydantic.Discriminator(lambda n: "small" if n in (1, 3) else "large"),
    ],
]

# Even when strict, pydantic takes these for what they are not. The prompt asks for none of them.
COERCED = [
    ((Level, Access), [True, False, -1]),
    ((pydantic.IPvAnyAddress,), [True, False, 0, 1, 2, 3, 15, 3000000000]),
    ((datetime.datetime, pydantic.PastDatetime), ["15", "-1.50", "+14155550123"]),
    ((pydantic.AwareDatetime,), ["15", "-1.50", "+14155550123", "2031-05-06T09:30Z"]),
    ((datetime.timedelta,), ["09:30", "09:30:00", "09:30:00.5", "25:00:00"]),
    ((decimal.Decimal, Price), ["١٢"]),
    ((Switches,), [{"1": 1}]),
]


def without(values, *others):
    """Unlike `in`, it tells 1 from true."""
    known = {json.dumps(value) for other in others for value in other}
    return [value for value in values if json.dumps(value) not in known]


def is_accepted(model, value, strict):
    try:
        model.model_validate_json(json.dumps({"v": value}), strict=strict)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("kind", MASKED + JUDGED, ids=lambda kind: repr(kind)[-60:])
def test_a_python_type_is_its_own_judge(kind, tiny_tokenizer):
    model = pydantic.create_model("f", v=(kind, ...))
    guide = compile_quietly([model], tiny_tokenizer)
    written = [value for value in VALUES if passes(guide, {"v": value})]
    refused = [value for value in written if not is_accepted(model, value, strict=False)]
    accepted = [value for value in VALUES if is_accepted(model, value, strict=True)]
    coerced = next((values for kinds, values in COERCED if any(kind is each for each in kinds)), [])
    assert without(accepted, coerced)
    assert without(accepted, written, coerced) == []
    assert [value for value in written if errors(guide, {"v": value})] == refused
    assert bool(refused) == any(kind is each for each in JUDGED), refused


@pytest.mark.parametrize("kind", [dict[Level, int], Annotated[Cat | Dog, Field(discriminator="kind")]])
def test_pydantics_schema_without_its_type(kind, tiny_tokenizer):
    """As an MCP server written in Python sends it."""
    model = pydantic.create_model("f", v=(kind, ...))
    guide = guide_for(model.model_json_schema(), tiny_tokenizer)
    accepted = [value for value in VALUES if is_accepted(model, value, strict=True)]
    assert len(accepted) > 1
    assert [
        value for value in accepted if passes(guide, {"v": value}) and not errors(guide, {"v": value})
    ] == accepted


# zod accepts these, though the standard refuses them under the schema that zod writes.
BEYOND_ZODS_SCHEMA = {
    "min(2)": ["😀"],  # zod 3 counts UTF-16 units
    "url()": ["https://example.com/a?b[]=1#c", "https://de.wikipedia.org/wiki/Köln"],
    "httpUrl()": ["https://example.com/a?b[]=1#c", "https://de.wikipedia.org/wiki/Köln"],
    "duration()": ["PT1H5S", "PT1.5S", "-P1D"],
    "3: z.string().time(": ["09:30", "09:30:00", "09:30:00.5"],
    "3: z.string().datetime(": ["2031-05-06T09:30", "2031-05-06T09:30Z", "2031-05-06T09:30:00"],
}
# The schemas of these leave out something that zod checks.
SAYS_LESS = re.compile(
    r"url\(|httpUrl|stringbool|3: .*(email|base64|[.]time|coerce|datetime\((\)|. local|. prec))"
)


@pytest.mark.parametrize("case", ZOD, ids=lambda case: case["name"][:70])
def test_the_schemas_that_zod_writes(case, tiny_tokenizer):
    guide = guide_for(case["schema"], tiny_tokenizer, undeclared_keys="allow")
    excused = [
        value for part, values in BEYOND_ZODS_SCHEMA.items() if part in case["name"] for value in values
    ]
    accepted = [value for value, verdict in zip(VALUES, case["verdicts"], strict=True) if verdict == "1"]
    valid = [value for value in VALUES if passes(guide, {"v": value}) and not errors(guide, {"v": value})]
    assert without(accepted, valid, excused) == []
    assert bool(without(valid, accepted)) == bool(SAYS_LESS.search(case["name"])), without(valid, accepted)
    has_unsatisfiable = any(entry.keyword == "schema" for entry in guide.unenforced)
    assert has_unsatisfiable == ("xor" in case["name"])  # every integer is a number too
