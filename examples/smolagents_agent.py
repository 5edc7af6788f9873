"""A smolagents agent on a local model, which must look before it answers. Needs the `smolagents` extra."""

from smolagents import EMPTY_PROMPT_TEMPLATES, ToolCallingAgent, tool
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskdecode as md
from maskdecode.hosts.smolagents import MaskedModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city.

    Args:
        city: The city's name.
    """
    return f"It is sunny in {city}."


def main(model, tokenizer) -> ToolCallingAgent:
    # This model was not trained on tools, so the mask may lead it to the nearest call.
    policy = md.Policy(
        states={"look": md.specified("get_weather", steer=True), "answer": md.none()},
        transitions=[("look", "success get_weather", "answer"), ("*", "user", "look")],
    )
    agent = ToolCallingAgent(
        tools=[get_weather],
        model=MaskedModel(model, tokenizer, policy=policy, max_new_tokens=96),
        # The default prompt spends a thousand tokens on a call format that the mask makes needless.
        prompt_templates={**EMPTY_PROMPT_TEMPLATES, "system_prompt": "You report the weather."},
        max_steps=3,
    )
    agent.run("What is the weather in Paris?")
    return agent


if __name__ == "__main__":
    main(AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL))
