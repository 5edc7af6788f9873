"""Holds a parsed turn to the choice that it was written under."""

from maskdecode.compiler.program import Program
from maskdecode.parser.arguments import read_json
from maskdecode.spec.choice import Choice
from maskdecode.spec.reply import Reply


def judge(reply: Reply, program: Program, choice: Choice) -> None:
    """Fills in errors and the value. `program` is that of the choice, and has checked each call's values."""
    allowed = set(program.allowed(choice)) if reply.calls else ()
    for count, call in enumerate(reply.calls, 1):
        if call.name in program.masked:  # which its errors say already
            continue
        if call.name in program.fragments and call.name not in allowed:
            call.errors.append(f"{call.name!r} may not be called in this turn")
        elif choice.max_calls and count > choice.max_calls:
            call.errors.append(f"this turn may hold no more calls than {choice.max_calls}")
    if reply.calls:
        return
    if choice.mode in ("required", "specified"):
        reply.errors.append("this turn must hold a call, and has none")
    elif choice.answer and program.answer:
        if reply.truncated:  # what is left of a number may well be valid
            reply.errors.append("the answer was cut off")
            return
        declared = choice.answer.declared
        value, faults = (
            (reply.text, []) if program.answer.is_bare else read_json(reply.text, subject="the answer is")
        )
        reply.errors = faults or program.answer.validator.errors(value) or declared.errors(value)
        if not reply.errors:
            reply.value = declared.convert(value)
