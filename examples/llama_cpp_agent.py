"""An agent on a GGUF file: python llama_cpp_agent.py MODEL.gguf. Needs the `llama-cpp` extra."""

import sys

from llama_cpp import Llama

import maskdecode as md


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"Sunny in {city}."


def main(path: str) -> md.Conversation:
    llama = Llama(path, n_ctx=2048, verbose=False)
    conversation = md.Conversation(llama, md.compile([get_weather], llama))

    conversation.user("Get the weather in the city of Paris.")
    (call,) = conversation.step(md.required(max_calls=1, steer=True)).calls
    conversation.observe(call, get_weather(**call.arguments))
    conversation.step(md.none(), max_new_tokens=16)
    return conversation


if __name__ == "__main__":
    conversation = main(sys.argv[1])
    print(*conversation.messages, conversation.stats, sep="\n")
