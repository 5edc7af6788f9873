"""A LangChain agent on a local model, with a tool and typed output. Needs the `langchain` extra."""

from typing import Literal

from langchain.agents import create_agent
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskdecode as md
from maskdecode.hosts.langchain import MaskedModel

MODEL = "ibm-granite/granite-4.0-350m"


class Forecast(BaseModel):
    city: str
    sky: Literal["sunny", "cloudy", "rainy"]


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It is rainy in {city}."


def main(model, tokenizer) -> dict:
    policy = md.Policy(
        states={"look": md.specified("get_weather", steer=True), "answer": md.none()},
        transitions=[("look", "success get_weather", "answer"), ("*", "user", "look")],
    )
    local = MaskedModel(model, tokenizer, policy=policy, max_tokens=96)
    agent = create_agent(local, [get_weather], response_format=Forecast)
    return agent.invoke({"messages": [{"role": "user", "content": "What is the weather in Paris?"}]})


if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    print(repr(main(model, AutoTokenizer.from_pretrained(MODEL))["structured_response"]))
