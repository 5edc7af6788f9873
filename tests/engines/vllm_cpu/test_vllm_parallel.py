"""Two replicas of two tensor-parallel ranks each, on a tiny model, under many clients and catalogs."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.request import urlopen

import pytest
from conftest import serving
from stock_clients import (
    call_text,
    chat,
    chat_request,
    messages,
    openai_client,
    refusal,
    responses,
    together,
    tool,
    wanting,
)

APIS = [chat, responses, messages]
FLAGS = "-tp 2 -dp 2 --data-parallel-address 127.0.0.1 --api-server-count 1 --max-num-seqs 64"


@pytest.fixture(scope="module")
def url(tiny_model, tmp_path_factory):
    with serving(tiny_model, tmp_path_factory.mktemp("server"), *FLAGS.split()) as server:
        yield server.url


def catalog(number):
    return [tool("f", n={"type": "integer", "minimum": number, "maximum": number + 1}), tool(f"g{number}")]


def test_200_requests_with_100_catalogs_end_valid_or_refused(url):
    def ask(number):
        api, tools, stream = APIS[number % 3], catalog(least := number % 100), number % 5 < 2
        options = {"stream": stream, "limit": 200}
        if number % 20 == 1:
            with openai_client(url).chat.completions.create(
                **chat_request("?", tools, "required"), stream=True
            ) as chunks:
                return next(chunks) and "cancelled"
        if number % 20 == 2:
            malformed = [*tools, tool("h", n={"minimum": "3"})]
            return "minimum" in refusal(partial(api, url, "?", malformed, **options)) and "malformed"
        if number % 20 == 3:
            got = api(url, "?", tools, "auto", **options, **wanting(call_text("f", n=-1), "No."))
            return (got.text, got.calls, len(got.report["refused"])) == ("No.", [], 1) and "forbidden"
        got = api(url, "?", tools, "required", **options, **wanting(call_text("f", n=least)))
        return got.calls == [("f", {"n": least})] and "valid"

    with ThreadPoolExecutor(100) as pool:
        outcomes = Counter(pool.map(ask, range(200)))
    assert outcomes == {"valid": 170, "cancelled": 10, "malformed": 10, "forbidden": 10}
    with urlopen(f"{url}/metrics") as page:
        lines = [
            line
            for line in page.read().decode().splitlines()
            if line.startswith("vllm:generation_tokens_total")
        ]
    assert [float(line.split()[-1]) > 0 for line in lines] == [True, True]  # both replicas


def slow_catalog(letter, count):
    patterns = {f"p{n}": {"type": "string", "pattern": f"{chr(letter + n)}.{{10}}$"} for n in range(count)}
    return [*catalog(1), {"name": "slow", "parameters": {"properties": patterns}}]


def test_every_rank_compiles_slow_catalogs_while_another_client_gets_its_tokens(url):
    request = chat_request("?", catalog(0), "none", limit=1500, ignore_eos=True, logprobs=True)
    chunks_meanwhile, is_compiled = [], threading.Event()

    def ask(letter):
        got = chat(url, "?", slow_catalog(letter, 6), "f", **wanting(call_text("f", n=1)))
        is_compiled.set()
        return got.calls

    def listen(chunks):
        while not is_compiled.is_set():
            chunks_meanwhile.append(next(chunks))

    with openai_client(url).chat.completions.create(**request, stream=True) as chunks:
        next(chunks)
        *calls, _ = together(*(partial(ask, 0x100 + 16 * n) for n in range(3)), partial(listen, chunks))
    assert calls == [[("f", {"n": 1})]] * 3 and len(chunks_meanwhile) > 12  # more steps than a call takes
