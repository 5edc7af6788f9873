"""Tool calls through `outlines.Generator`. Needs the `outlines` extra."""

import outlines
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskdecode as md

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"Sunny in {city}."


def main(model, tokenizer) -> list[md.Reply]:
    guide = md.compile([get_weather], tokenizer)
    choice = md.required(max_calls=1)
    generator = outlines.Generator(
        outlines.from_transformers(model, tokenizer), processor=guide.processor(choice)
    )

    # outlines applies the chat template itself, without tools, and returns only the new text.
    questions = [f"Call get_weather for the city of {city}." for city in ("Paris", "Lima")]
    return [guide.parse(text) for text in generator.batch(questions, max_new_tokens=64)]


if __name__ == "__main__":
    for reply in main(AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)):
        print(reply.calls)
