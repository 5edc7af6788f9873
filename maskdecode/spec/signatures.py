"""The parameters of a function, a method or a `functools.partial`, in a form that pydantic reads."""

import inspect
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, get_type_hints


def is_function(given: Any) -> bool:
    return isinstance(given, partial) or inspect.isroutine(given)


def unbound(function: Any) -> Any:
    """The function inside any partials."""
    return unbound(function.func) if isinstance(function, partial) else function


def open_parameters(function: Any) -> list[inspect.Parameter]:
    """What a caller has yet to give. A keyword that a partial binds, such as a key, is not the model's."""
    bound = _bound_keywords(function)
    return [each for each in _signature(function).parameters.values() if each.name not in bound]


def stand_in_for(function: Any, *, shares_defaults: bool = False) -> Callable[..., dict[str, Any]]:
    """Takes the open parameters, and returns them. pydantic would look quoted types up in this module."""
    bound, parameters = _bound_keywords(function), open_parameters(function)
    if shares_defaults:
        parameters = [_with_uncopied_default(each) for each in parameters]

    def stand_in(**keywords: Any) -> dict[str, Any]:
        if taken := bound.intersection(keywords):  # they came in through **kwargs
            raise TypeError(f"{min(taken)!r} is not a declared key")
        return keywords

    vars(stand_in)["__signature__"] = inspect.Signature(parameters)
    typed = (each for each in parameters if each.annotation is not each.empty)
    stand_in.__annotations__ = {each.name: each.annotation for each in typed}
    scope = getattr(inspect.unwrap(unbound(function)), "__globals__", {})
    stand_in.__annotations__ = get_type_hints(stand_in, scope, include_extras=True)
    return stand_in


def _with_uncopied_default(parameter: inspect.Parameter) -> inspect.Parameter:
    """pydantic copies a default that has no hash, but a function may count on its very list or dict."""
    from pydantic import Field

    if isinstance(parameter.default, Hashable):
        return parameter
    return parameter.replace(default=Field(default_factory=lambda: parameter.default))


def _signature(function: Any) -> inspect.Signature:
    if isinstance(function, partial):  # made anew, since `update_wrapper` hides what it binds
        function = partial(function.func, *function.args, **function.keywords)
    return inspect.signature(function)


def _bound_keywords(function: Any) -> set[str]:
    return {*function.keywords, *_bound_keywords(function.func)} if isinstance(function, partial) else set()
