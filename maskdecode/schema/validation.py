"""Checks finished arguments against a tool's whole schema, the keywords that the mask relaxes included."""

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import regress

from maskdecode.automata.backtracking import Searcher
from maskdecode.automata.grammar import compile_grammar
from maskdecode.automata.work import MAX_WORK, SPARED, OutOfWork, Work, metered, spend
from maskdecode.errors import LimitError
from maskdecode.schema.limits import RELAXING_SHARE
from maskdecode.schema.normalise.normal import read_document
from maskdecode.schema.normalise.unions import value_at
from maskdecode.schema.read.dialects import ANYTHING, IMPOSSIBLE, Subschema, is_number
from maskdecode.schema.scalars.admitted import admits, exact, identity, pattern_text
from maskdecode.schema.scalars.string_formats import format_shape
from maskdecode.schema.shapes import Array, Object, Text, Value
from maskdecode.spec.grammars import GrammarSource
from maskdecode.spec.pointers import pointer, pointer_to
from maskdecode.spec.rules import mismatch
from maskdecode_kernels.machine.layout import MAX_DEPTH

_MAX_ERRORS = 20
_MAX_MESSAGE = 300
_MAX_BRANCHES = 1_000  # groups and bars: `regress` recurses on them, and a full stack kills the process

_ESCAPED_PUNCTUATION = re.compile(r"\\([ -/:-@\[-`{-~])")
_FOREIGN = re.compile(r"\\[^0-9bBcdDfknrsStuvwWx]|\\[ux]\{|\{,[0-9]*\}|\[:\^?[a-z]+:\]")

_CHECKING_SHARE = 1 / 3  # of the work that a tool may take to compile
_KEYWORD_COST = 6  # in steps of work
_ERROR_COST = 16
_IN_PLACE = ("allOf", "anyOf", "oneOf")


@dataclass
class _Check:
    """What one check has found out. Schemas and instances go by their ids, and outlive it."""

    definitions: dict[str, Any]
    first_errors: dict[tuple[str, int], tuple[Any, str | None]] = field(default_factory=dict)  # by reference
    verdicts: dict[tuple[int, int], tuple[Any, bool]] = field(default_factory=dict)
    evaluated: dict[tuple[int, int], set[Any]] = field(default_factory=dict)
    listed: dict[int, set[Hashable]] = field(default_factory=dict)  # by enum
    patterns: dict[str, Text | str | None] = field(default_factory=dict)  # as `pattern_text` gives them
    pattern_work: Work = field(default_factory=Work)  # as a rule they are cached, and take no time
    searcher: Searcher = field(default_factory=Searcher)


_check: ContextVar[_Check] = ContextVar("check")


class Fault(NamedTuple):
    path: str  # a JSON pointer
    keyword: str
    message: str


_UNCHECKED = "the arguments could not be checked"
_TOO_MUCH_WORK = Fault("", "schema", f"{_UNCHECKED}: that takes more work than one call may")
_TOO_DEEP = Fault("", "schema", f"{_UNCHECKED}: they or the schema's references nest too deeply")


def work_for(arguments: Any) -> Work:
    return Work(len(repr(arguments)), _CHECKING_SHARE)


class Validator:
    """Reads the schema exactly as the mask does, and has `jsonschema` apply it. Safe to share."""

    def __init__(
        self, parameters: Any, closed_root: Value | None, narrowing: Any = None, is_answer: bool = False
    ) -> None:
        """`closed_root` is the schema's normal form, if undeclared keys are forbidden."""
        self._source, self._root = (parameters, narrowing, is_answer), closed_root

    def errors(
        self, arguments: Any, is_surely_valid: Callable[[], bool] | None = None, work: Work | None = None
    ) -> list[str]:
        """What is wrong with `arguments`, each with its JSON pointer; nothing if they are valid.

        `is_surely_valid` is asked only if checking them takes too much work. Checks may share their `work`.
        """
        faults = self.faults(arguments, work)
        if faults == [_TOO_MUCH_WORK] and is_surely_valid and is_surely_valid():
            return []
        messages = (f"{path}: {message}" if path else message for path, _, message in faults)
        return list(dict.fromkeys(messages))

    def faults(self, arguments: Any, work: Work | None = None) -> list[Fault]:
        try:
            with metered(work or work_for(arguments)):
                token = _check.set(_Check(self._checker.schema["$defs"]))
                try:
                    return self._faults(arguments)
                finally:
                    _check.reset(token)
        except OutOfWork:
            return [_TOO_MUCH_WORK]
        except BaseException as error:
            # A RecursionError within jsonschema's Rust maps comes out as a panic, whose class has no module.
            if isinstance(error, RecursionError | LimitError) or type(error).__name__ == "PanicException":
                return [_TOO_DEEP]
            raise

    def _faults(self, arguments: Any) -> list[Fault]:
        errors = list(islice(self._checker.iter_errors(arguments), _MAX_ERRORS))
        found = [
            Fault(pointer_to(error.absolute_path), error.validator or "schema", _shorten(error.message))
            for error in errors
        ]
        if self._root:
            explained = {
                pointer_to(error.absolute_path)
                for error in errors
                if error.validator in ("additionalProperties", "unevaluatedProperties")
                or "propertyNames" in error.schema_path
            }
            undeclared = _undeclared_keys(arguments, [self._root], "", MAX_DEPTH)
            unexplained = islice((entry for entry in undeclared if entry[0] not in explained), _MAX_ERRORS)
            found += [Fault(path, "additionalProperties", _shorten(message)) for path, message in unexplained]
        return found

    @cached_property
    @metered()
    def _checker(self) -> Any:
        document = read_document("", *self._source)
        schema = _as_draft_2020([document.at(document.raw, ""), *document.beside])
        return _checker_class()({"type": "object"} | schema if document.is_arguments else schema)


def _shorten(message: str) -> str:
    half = _MAX_MESSAGE // 2
    return message if len(message) <= _MAX_MESSAGE else f"{message[:half]} ... {message[-half:]}"


def _undeclared_keys(instance: Any, values: list[Value], path: str, depth: int) -> Iterator[tuple[str, str]]:
    """The keys that no alternative for their object has a place for."""
    if not values or not depth:
        return
    if not isinstance(instance, dict | list):
        return
    shapes = dict.fromkeys(shape for value in values for shape in value.shapes)
    spend((1 + len(instance)) * (1 + len(shapes) // 4))
    if isinstance(instance, dict) and (objects := [shape for shape in shapes if isinstance(shape, Object)]):
        for key, item in instance.items():
            places = [
                value
                for shape in objects
                if (value := value_at(shape, key)).shapes or key in shape.properties
            ]
            if not places:
                yield path, f"{key!r} is not a declared key"
            yield from _undeclared_keys(item, places, pointer(path, key), depth - 1)
    elif isinstance(instance, list):
        arrays = [shape for shape in shapes if isinstance(shape, Array)]
        for index, item in enumerate(instance):
            places = [shape.prefix[index] if index < len(shape.prefix) else shape.rest for shape in arrays]
            yield from _undeclared_keys(item, places, pointer(path, index), depth - 1)


def _as_draft_2020(roots: list[Subschema]) -> dict[str, Any]:
    """The schema with every reference pointing into one flat `$defs`, so that none can lead outside."""
    written: dict[Subschema, dict[str, Any]] = {}
    targets: dict[Subschema, int] = {}
    pending: list[Subschema] = []

    def write(value: Any) -> Any:
        if isinstance(value, list):
            return [write(item) for item in value]
        if isinstance(value, dict):
            return {key: write(item) for key, item in value.items()}
        if not isinstance(value, Subschema):
            return value
        if value in (ANYTHING, IMPOSSIBLE):
            return value is ANYTHING
        if value not in written:
            written[value] = {}
            pending.append(value)
        return written[value]

    top = write(roots)
    while pending:
        subschema = pending.pop()
        schema = {key: value if key == "enum" else write(value) for key, value in subschema.keywords.items()}
        if "$ref" in schema:
            schema["$ref"] = f"#/$defs/{targets.setdefault(subschema.keywords['$ref'], len(targets))}"
        if types := schema.pop("type", None):
            schema["type"] = sorted(types - {"integer"} if "number" in types else types)
        elif types is not None:
            schema["not"] = {}
        if subschema.unresolved:
            schema["unresolved"] = subschema.unresolved[0].reason
        if schema.pop("nullable", False):
            schema = {"if": {"type": "null"}, "else": schema}
        written[subschema].update(schema)
    definitions = {str(number): write(target) for target, number in targets.items()}
    return {"allOf": top, "$defs": definitions}


def _without_escaped_punctuation(pattern: str) -> str:
    """Unicode mode refuses most of it, which every dialect reads as itself."""
    return _ESCAPED_PUNCTUATION.sub(lambda escape: f"\\x{ord(escape[1]):02x}", pattern)


def _as_ecmascript(pattern: str) -> regress.Regex | None:
    """Outside unicode mode ECMAScript reads `\\Z` as "Z", which no author means."""
    if pattern.count("(") + pattern.count("|") > _MAX_BRANCHES:
        return None
    spelled = _without_escaped_punctuation(pattern)
    for flags in ("u",) if _FOREIGN.search(spelled) else ("u", None):
        with suppress(regress.RegressError, UnicodeEncodeError):
            return regress.Regex(spelled, flags)
    return None


def _search(pattern: str, text: str) -> bool | None:
    """Whether `pattern` is found in `text`; None if neither ECMAScript nor Python can read it."""
    check = _check.get()
    if pattern not in check.patterns:
        with metered(check.pattern_work) as work:
            is_spared = work.spent > RELAXING_SHARE * MAX_WORK
            check.patterns[pattern] = SPARED if is_spared else pattern_text(pattern)
    shape = check.patterns[pattern]
    spend(2)
    if not isinstance(shape, str):
        return shape is not None and admits(shape, text)  # in linear time
    return check.searcher.finds(pattern, text.encode(errors="replace").decode())


def _has_format(text: str, name: str) -> bool:
    if name == "regex":
        return _as_ecmascript(text) is not None
    if name == "idn-hostname":
        import idna

        with suppress(UnicodeError):
            return bool(idna.encode(text))
        return False
    with metered():  # the formats are few
        shape = format_shape(name)
    return shape is None or admits(shape, text)


def _hashable(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal."""
    if isinstance(value, dict | list):
        spend(1 + len(value))
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    return (list, *map(_hashable, value)) if isinstance(value, list) else identity(value)


def _holds(checker: Any, instance: Any, schema: Any) -> bool:
    verdicts, key = _check.get().verdicts, (id(schema), id(instance))
    if key not in verdicts:
        verdicts[key] = instance, next(checker.descend(instance, schema), None) is None
    return verdicts[key][1]


def _evaluated(checker: Any, instance: Any, schema: Any) -> set[Any]:
    """The keys or indices that `schema` evaluates, but for its own `unevaluated` keyword.

    jsonschema works them out anew at every level, which takes exponential time.
    """
    check, key = _check.get(), (id(schema), id(instance))
    if key in check.evaluated:
        return check.evaluated[key]
    is_object = isinstance(instance, dict)
    everything = set(instance if is_object else range(len(instance)))
    if ("additionalProperties" if is_object else "items") in schema:
        found = everything
    elif is_object:
        patterns = schema.get("patternProperties", ())
        found = {name for name in instance if any(_search(each, name) is not False for each in patterns)}
        found |= everything.intersection(schema.get("properties", ()))
    else:
        found = set(range(len(schema.get("prefixItems", ()))))
        if "contains" in schema:
            found |= {index for index in everything if _holds(checker, instance[index], schema["contains"])}
    for branch in _applied_in_place(checker, instance, schema):
        spend(_KEYWORD_COST + len(instance) // 4)
        if isinstance(branch, dict):
            takes_the_rest = ("unevaluatedProperties" if is_object else "unevaluatedItems") in branch
            found |= everything if takes_the_rest else _evaluated(checker, instance, branch)
    check.evaluated[key] = found
    return found


def _applied_in_place(checker: Any, instance: Any, schema: Any) -> Iterator[Any]:
    """The subschemas whose evaluations count. Where one that must hold does not, that is the error."""
    if "$ref" in schema:
        yield _check.get().definitions[schema["$ref"].rpartition("/")[2]]
    yield from schema.get("allOf", ())
    for union in ("anyOf", "oneOf"):
        yield from (branch for branch in schema.get(union, ()) if _holds(checker, instance, branch))
    if isinstance(instance, dict):
        yield from (branch for name, branch in schema.get("dependentSchemas", {}).items() if name in instance)
    if "if" in schema:
        case = ("if", "then") if _holds(checker, instance, schema["if"]) else ("else",)
        yield from (schema[keyword] for keyword in case if keyword in schema)


def _billed(keyword: str, apply: Callable[..., Any]) -> Callable[..., Iterator[Any]]:
    """It adds no frame to the stack while the keyword is applied."""
    reads_its_value = keyword != "enum"

    def billed(checker: Any, value: Any, instance: Any, schema: Any) -> Iterator[Any]:
        steps = _KEYWORD_COST
        if reads_its_value and isinstance(value, dict | list):
            steps += len(value) // (1 if keyword in _IN_PLACE else 16)
        if keyword != "type" and isinstance(instance, dict | list):
            steps += len(instance) // 2
        spend(steps)
        return map(_billed_error, apply(checker, value, instance, schema) or ())

    return billed


def _billed_error(error: Any) -> Any:
    """A message quotes the instance, however long that is."""
    is_new = not error.relative_schema_path
    spend(_ERROR_COST + len(error.message) // 32 if is_new else 2)
    return error


@cache
def _checker_class() -> Any:
    """Draft 2020-12 with ECMAScript patterns, decimal multiples and the formats that the mask knows."""
    from jsonschema import Draft202012Validator, ValidationError, validators

    def reference(checker: Any, target: str, instance: Any, schema: Any) -> Iterator[Any]:
        # References that fan out and meet again would take exponential time without the verdicts.
        verdicts, key = _check.get().first_errors, (target, id(instance))
        if key not in verdicts:
            follow = Draft202012Validator.VALIDATORS["$ref"]
            errors = list(islice(follow(checker, target, instance, schema), _MAX_ERRORS))
            verdicts[key] = instance, errors[0].message if errors else None
            yield from errors
        elif message := verdicts[key][1]:
            yield ValidationError(message)

    def unresolved(checker: Any, reason: str, instance: Any, schema: Any) -> Iterator[Any]:
        yield ValidationError(f"this value could not be checked: {reason}")

    def pattern(checker: Any, source: str | GrammarSource, instance: Any, schema: Any) -> Iterator[Any]:
        if not isinstance(instance, str):
            return
        if isinstance(source, GrammarSource):
            with metered():  # the tool has paid for it
                grammar = compile_grammar(source)
            if fault := grammar.fault(instance):
                yield ValidationError(fault)
        elif _search(source, instance) is False:
            yield ValidationError(mismatch(instance, source))

    def string_format(checker: Any, name: str, instance: Any, schema: Any) -> Iterator[Any]:
        if isinstance(instance, str) and not _has_format(instance, name):
            yield ValidationError(f"{instance!r} is not a valid {name}")

    def multiple_of(checker: Any, step: float, instance: Any, schema: Any) -> Iterator[Any]:
        if is_number(instance) and exact(instance) % exact(step):
            yield ValidationError(f"{instance!r} is not a multiple of {step!r}")

    def unique_items(checker: Any, unique: bool, instance: Any, schema: Any) -> Iterator[Any]:
        if unique and isinstance(instance, list) and len(set(map(_hashable, instance))) < len(instance):
            yield ValidationError(f"{instance!r} has non-unique elements")

    def pattern_properties(checker: Any, patterns: Any, instance: Any, schema: Any) -> Iterator[Any]:
        for key in instance if isinstance(instance, dict) else ():
            for source, subschema in patterns.items():
                if _search(source, key):
                    yield from checker.descend(instance[key], subschema, path=key, schema_path=source)

    def additional_properties(checker: Any, subschema: Any, instance: Any, schema: Any) -> Iterator[Any]:
        for key in instance if isinstance(instance, dict) else ():
            if key in schema.get("properties", ()):
                continue
            if any(_search(source, key) is not False for source in schema.get("patternProperties", ())):
                continue
            if subschema is False:
                yield ValidationError(f"{key!r} is not a declared key")
            else:
                yield from checker.descend(instance[key], subschema, path=key)

    def enum(checker: Any, values: list[Any], instance: Any, schema: Any) -> Iterator[Any]:
        listed = _check.get().listed
        if id(values) not in listed:
            listed[id(values)] = set(map(_hashable, values))
        if _hashable(instance) not in listed[id(values)]:
            yield ValidationError(f"{instance!r} is not one of {values!r}")

    def unevaluated(kind: type, noun: str, checker: Any, subschema: Any, instance: Any, schema: Any) -> Any:
        if not isinstance(instance, dict | list) or not isinstance(instance, kind):
            return
        evaluated = _evaluated(checker, instance, schema)
        members = instance.items() if isinstance(instance, dict) else enumerate(instance)
        rest = [(place, member) for place, member in members if place not in evaluated]
        if refused := [pair for pair in rest if not _holds(checker, pair[1], subschema)]:
            quoted = ", ".join(repr(place if kind is dict else member) for place, member in refused)
            problem = "are not allowed" if subschema is False else "are not valid under the given schema"
            verb = "was" if len(refused) == 1 else "were"
            yield ValidationError(f"Unevaluated {noun} {problem} ({quoted} {verb} unexpected)")

    keywords = {
        **Draft202012Validator.VALIDATORS,
        "$ref": reference,
        "additionalProperties": additional_properties,
        "enum": enum,
        "format": string_format,
        "multipleOf": multiple_of,
        "pattern": pattern,
        "patternProperties": pattern_properties,
        "unevaluatedItems": partial(unevaluated, list, "items"),
        "unevaluatedProperties": partial(unevaluated, dict, "properties"),
        "uniqueItems": unique_items,
        "unresolved": unresolved,
    }
    billed = {keyword: _billed(keyword, apply) for keyword, apply in keywords.items()}
    return validators.extend(Draft202012Validator, billed)
