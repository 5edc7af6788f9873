"""Requests with different catalogs and choices in one batch of transformers' continuous batching."""

from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig

import maskdecode as md
from maskdecode.hosts.continuous_batching import MaskedManager

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Get the weather in the city of Paris."}]


def get_weather(city: str) -> str:
    """Get the weather in a city."""


def get_time(city: str) -> str:
    """Get the time in a city."""


def main(model, tokenizer) -> dict[str, md.Reply]:
    one_call = md.required(max_calls=1, steer=True)  # this model was not trained on tools
    requests = {
        "weather": (md.compile([get_weather], tokenizer), one_call),
        "time": (
            md.compile([get_weather, get_time], tokenizer),
            md.specified("get_time", max_calls=1, steer=True),
        ),
    }
    small_cache = ContinuousBatchingConfig(page_size=32, num_blocks=64, max_batch_tokens=256)
    manager = MaskedManager(model, continuous_batching_config=small_cache)
    manager.start()
    try:
        for name, (guide, choice) in requests.items():
            prompt = guide.prompt(MESSAGES, choice)
            manager.add_request(prompt, request_id=name, max_new_tokens=64, guide=guide, choice=choice)
        results = [manager.get_result() for _ in requests]
    finally:
        manager.stop()

    return dict(zip((result.request_id for result in results), manager.replies(results), strict=True))


if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    for name, reply in main(model, AutoTokenizer.from_pretrained(MODEL)).items():
        print(name, reply.calls)
