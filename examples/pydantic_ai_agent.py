"""A pydantic-ai agent on a local model, with a tool and typed output. Needs the `pydantic-ai` extra."""

from typing import Literal

from pydantic import BaseModel
from pydantic_ai import Agent, AgentRunResult
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskdecode as md
from maskdecode.hosts.pydantic_ai import MaskedModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Forecast(BaseModel):
    city: str
    sky: Literal["sunny", "cloudy", "rainy"]


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It is sunny in {city}."


def main(model, tokenizer) -> AgentRunResult[Forecast]:
    # This model was not trained on tools, so the mask may lead it to the nearest call.
    policy = md.Policy(
        states={"look": md.specified("get_weather", steer=True), "answer": md.none(max_calls=1)},
        transitions=[("look", "success get_weather", "answer"), ("*", "user", "look")],
    )
    agent = Agent(MaskedModel(model, tokenizer, policy=policy), tools=[get_weather], output_type=Forecast)
    return agent.run_sync("What is the weather in Paris?", model_settings={"max_tokens": 96})


if __name__ == "__main__":
    print(main(AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)).output)
