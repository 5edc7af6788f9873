"""The two JSON Schemas of a Python type. pydantic's own describes a type, but is not what it validates."""

import json
import operator
import re
from collections.abc import Iterable
from enum import Flag
from functools import reduce
from typing import Any

from pydantic import EmailStr
from pydantic.json_schema import GenerateJsonSchema

Schema = dict[str, Any]

_INTEGER = "^-?(?:0|[1-9][0-9]*)$"
_DECIMAL = r"^[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[Ee][+-]?[0-9]+)?$"
_MAILBOX_PART = r'[^\x00- "(),.:;<>@\[\\\]]+'
_DOMAIN_PART = r"[0-9A-Za-z\-\u00a1-\u{10ffff}]+"
_EMAIL = rf"^{_MAILBOX_PART}(?:\.{_MAILBOX_PART})*@{_DOMAIN_PART}(?:\.{_DOMAIN_PART})+$"
_HOST_AND_PATH = r'//[^\x00- "#/<>?\\^|]+(?:[/?#].*)?$'
_SCHEMES_WITH_HOST = frozenset({"ftp", "http", "https", "ws", "wss"})
_REGEX_FLAGS = {re.ASCII: "a", re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x"}
_ZONED_FORMATS = {"aware": "{}", "naive": "{}-local", None: "iso-{}"}
_OWN_FORMATS: dict[str, Schema] = {
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    **{f"uuid{n}": {"format": "uuid", "pattern": f"^.{{14}}{n}.{{4}}[89ABab]"} for n in range(1, 9)},
}


class ShownSchema(GenerateJsonSchema):
    """For the prompt: pydantic's schema, except where that asks for what the type refuses."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # a title that repeats the key only lengthens the prompt

    def datetime_schema(self, schema: Any) -> Schema:
        is_naive = schema.get("tz_constraint") == "naive"
        return super().datetime_schema(schema) | ({"format": "date-time-local"} if is_naive else {})

    def model_fields_schema(self, schema: Any) -> Schema:
        return self._at_aliases(super().model_fields_schema(schema), schema["fields"].items())

    def typed_dict_schema(self, schema: Any) -> Schema:
        return self._at_aliases(super().typed_dict_schema(schema), schema["fields"].items())

    def dataclass_args_schema(self, schema: Any) -> Schema:
        fields = [
            field for field in schema["fields"] if field.get("init") is not False
        ]  # others are not read
        written = super().dataclass_args_schema(schema | {"fields": fields})
        return self._at_aliases(written, [(field["name"], field) for field in fields])

    def arguments_schema(self, schema: Any) -> Schema:
        written = super().arguments_schema(schema)
        if written.get("type") != "object":
            return written
        if schema.get("var_kwargs_mode") == "unpacked-typed-dict":
            unpacked = self.resolve_ref_schema(written.pop("additionalProperties"))
            written["properties"] |= unpacked["properties"]
            written["required"] = [*written.get("required", ()), *unpacked.get("required", ())]
        elif not written["properties"]:  # with **kwargs alone, it would read as taking no arguments
            written.setdefault("additionalProperties", True)
        return self._at_aliases(written, [(each["name"], each) for each in schema["arguments_schema"]])

    def _at_aliases(self, written: Schema, fields: Iterable[tuple[str, Any]]) -> Schema:
        """Moves a field that is read from an `AliasPath` there. pydantic leaves it under its own name."""
        config = self._config.config_dict
        if config.get("validate_by_name") or config.get("populate_by_name"):
            return written
        for name, field in fields:
            alias = field.get("validation_alias", field.get("alias"))
            if not isinstance(alias, list) or name not in written["properties"]:
                continue
            paths = alias if isinstance(alias[0], list) else [alias]
            if [name] not in paths:
                if is_required := name in written.get("required", ()):
                    written["required"].remove(name)
                _place(written, paths[0], written["properties"].pop(name), is_required)
        return written


class EnforcedSchema(ShownSchema):
    """For the mask: as near to what the type accepts as a schema gets. The type judges the rest."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def generate_inner(self, schema: Any) -> Schema:
        """Replaces the formats that a type writes over its core schema."""
        written = super().generate_inner(schema)
        target = self._resolved(written)
        validator = schema["function"]["function"] if schema["type"] == "function-after" else None
        name = target.get("format")
        if name == "email" and getattr(validator, "__self__", None) is EmailStr:
            del target["format"]
            target["pattern"] = _EMAIL  # any script, and a dot in the domain
        elif isinstance(name, str) and name in _OWN_FORMATS:
            del target["format"]
            target |= _OWN_FORMATS[name] | target
        return written

    def str_schema(self, schema: Any) -> Schema:
        written = super().str_schema(schema)
        if (pattern := schema.get("pattern")) is not None:
            flags = "".join(
                name for flag, name in _REGEX_FLAGS.items() if flag & getattr(pattern, "flags", 0)
            )
            written["pattern"] = f"(?{flags or 'u'}){written['pattern']}"  # Rust's and Python's \w is Unicode
        return written

    def datetime_schema(self, schema: Any) -> Schema:
        return _zoned("date-time", schema)

    def time_schema(self, schema: Any) -> Schema:
        return _zoned("time", schema)

    def timedelta_schema(self, schema: Any) -> Schema:
        return {"type": "string", "format": "iso-duration"}

    def decimal_schema(self, schema: Any) -> Schema:
        number, _ = super().decimal_schema(schema)["anyOf"]
        text = {"type": "string"} | ({} if schema.get("allow_inf_nan") else {"pattern": _DECIMAL})
        return {"anyOf": [number, text]}

    def url_schema(self, schema: Any) -> Schema:
        """Not `format: uri`, which has no letter past ASCII, and no `[]` in a query."""
        schemes = schema.get("allowed_schemes")
        needs_host = schema.get("host_required") or (schemes and _SCHEMES_WITH_HOST.issuperset(schemes))
        scheme = "|".join(map(re.escape, schemes)) if schemes else r"[A-Za-z][A-Za-z0-9+.\-]*"
        rest = _HOST_AND_PATH if needs_host and "default_host" not in schema else ""
        return _without(super().url_schema(schema), "format") | {"pattern": f"^(?:{scheme}):{rest}"}

    def enum_schema(self, schema: Any) -> Schema:
        if not issubclass(schema["cls"], Flag):
            return super().enum_schema(schema)
        every_flag = reduce(operator.or_, (member.value for member in schema["members"]))
        return {"type": "integer", "minimum": 0, "maximum": every_flag}

    def tagged_union_schema(self, schema: Any) -> Schema:
        """The tag picks a branch, so branches may overlap; and it is needed even where it has a default."""
        written = super().tagged_union_schema(schema)
        tag = written.get("discriminator", {}).get("propertyName")
        return {"anyOf": written["oneOf"]} | ({"required": [tag]} if tag else {})

    def dict_schema(self, schema: Any) -> Schema:
        values = self.generate_inner(schema["values_schema"]) if "values_schema" in schema else {}
        written: Schema = {"type": "object", "additionalProperties": values or True}
        if "keys_schema" in schema and (keys := self._as_key(self.generate_inner(schema["keys_schema"]))):
            written["propertyNames"] = keys
        self.update_with_validations(written, schema, self.ValidationsMapping.object)
        return written

    counter_schema = frozendict_schema = ordered_dict_schema = dict_schema

    def _resolved(self, written: Schema) -> Schema:
        """What a reference points to. One to a type that is still being written says nothing yet."""
        if written.get("$ref") not in self.json_to_defs_refs:
            return written
        return self.definitions.get(self.json_to_defs_refs[written["$ref"]], {})

    def _as_key(self, written: Schema) -> Schema:
        """The strings that stand for these values as keys of a JSON object."""
        written = self._resolved(written)
        if "anyOf" in written and "type" not in written:
            return {"anyOf": [self._as_key(branch) for branch in written["anyOf"]]}
        if "enum" in written or "const" in written:
            values = written.get("enum") or [written["const"]]
            return {"enum": [value if isinstance(value, str) else json.dumps(value) for value in values]}
        spellings: dict[Any, Schema] = {
            "string": _without(written, "type"),
            "integer": {"pattern": _INTEGER},
            "number": {"pattern": _DECIMAL},
            "boolean": {"enum": ["true", "false"]},
        }
        return spellings.get(written.get("type"), {})


def _without(written: Schema, keyword: str) -> Schema:
    return {key: value for key, value in written.items() if key != keyword}


def _zoned(name: str, schema: Any) -> Schema:
    zone = schema.get("tz_constraint")  # or an offset in seconds
    return {"type": "string", "format": _ZONED_FORMATS.get(zone, "{}").format(name)}


def _place(parent: Schema, path: list[str | int], field: Schema, is_required: bool) -> None:
    """Writes the objects and arrays that lead along `path` to `field`."""
    step, *rest = path
    if isinstance(step, str):
        parent["type"] = "object"
        child = parent.setdefault("properties", {}).setdefault(step, {})
        if is_required and step not in parent.setdefault("required", []):
            parent["required"].append(step)
    else:
        parent["type"] = "array"
        items, count = parent.setdefault("prefixItems", []), step + 1 if step >= 0 else -step
        items += [{} for _ in range(count - len(items))]
        child = items[step]
        if is_required:
            parent["minItems"] = max(count, parent.get("minItems", 0))
    if rest:
        _place(child, rest, field, is_required)
    else:
        child |= field
