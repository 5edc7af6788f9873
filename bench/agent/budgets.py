"""`finish=True` at every budget up to 80 tokens: a valid call in time, or a refusal before any decoding."""

from typing import Any

import jsonschema

import maskdecode as md
from bench.agent import common
from bench.agent.bfcl import Question, read_questions
from bench.agent.lockstep import Lane, Lockstep
from bench.agent.memo import MemoModel

LARGEST = 80


def sweep(question: Question, model: MemoModel, tokenizer: Any) -> dict[str, Any]:
    guide = md.compile(question.tools, tokenizer)
    prompt, decoder = guide.prompt(question.messages, md.auto()), model.decoder(guide)
    schemas = {tool.name: jsonschema.Draft202012Validator(tool.parameters) for tool in guide.tools}
    refused, valid, cut_short = [], 0, 0
    for budget in range(LARGEST, 0, -1):
        try:
            turn = decoder.generate(prompt, md.required(), max_new_tokens=budget, finish=True)
        except md.BudgetError:
            refused.append(budget)
            continue
        model.learn(prompt[-8:] + turn.ids)
        reply = guide.parse(prompt + turn.ids)
        in_time = len(turn.ids) <= budget and reply.calls and not reply.truncated
        valid += bool(in_time) and all(schemas[call.name].is_valid(call.arguments) for call in reply.calls)
        cut_short += any(call.cut_short for call in turn.reply.calls)
    smallest = max(refused, default=0) + 1
    return {
        "smallest budget": smallest,
        "refuses only below it": len(refused) == smallest - 1,
        "budgets": LARGEST - len(refused),
        "valid": valid,
        "cut short": cut_short,
    }


def main(arguments: list[str] | None = None) -> None:
    parser = common.options(__doc__, bfcl=True)
    parser.add_argument("--prompts", type=int, default=3)
    args = parser.parse_args(arguments)
    questions = read_questions(args.bfcl, args.prompts)
    model, tokenizer = common.load(args)
    sweeps = dict.fromkeys(question.id for question in questions)

    def work(question: Question, lane: Lane) -> None:
        sweeps[question.id] = sweep(question, MemoModel(model, lane), tokenizer)

    Lockstep(model).run(work, questions, len(questions))
    common.save(args, "agent-budgets", {"summary": {"prompt": sweeps}})


if __name__ == "__main__":
    main()
