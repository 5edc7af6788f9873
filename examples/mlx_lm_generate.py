"""A tool call through mlx-lm. Needs the `mlx-lm` extra."""

from mlx_lm import load, stream_generate

import maskdecode as md
from maskdecode.hosts.mlx_lm import MaskProcessor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"Sunny in {city}."


def main(model, tokenizer) -> md.Reply:
    # The mask may end a turn only with a token on which mlx-lm stops.
    guide = md.compile([get_weather], tokenizer, eos_token_ids=tokenizer.eos_token_ids)
    choice = md.required(max_calls=1, steer=True)  # this model was not trained on tools
    prompt = guide.prompt([{"role": "user", "content": "Get the weather in the city of Paris."}], choice)

    processor = MaskProcessor(guide, choice, prompt)
    steps = stream_generate(model, tokenizer, prompt, max_tokens=64, logits_processors=[processor])
    return processor.replies([[step.token for step in steps]])[0]


if __name__ == "__main__":
    print(main(*load(MODEL)).calls)
