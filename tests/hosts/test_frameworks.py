import ast
import copy
import importlib
import runpy
import sys
from pathlib import Path
from typing import Any, Literal

import pytest
from support.hosts import TOOLS, encode, random_llama

import maskdecode as md
from maskdecode.agent import Event


def example(name):
    return runpy.run_path(Path(__file__).parents[2] / "examples" / f"{name}.py")["main"]


@pytest.fixture(scope="module")
def model(tiny_tokenizer):
    return random_llama(tiny_tokenizer)


def recording(seen, *choices):
    """A policy that takes the choices in turn, and keeps the events that it was last given."""
    remaining = iter(choices)

    def policy(events):
        seen[:] = events
        return next(remaining)

    return policy


def spy_on(local):
    """The guide and the choice of each turn that a `MaskedModel` decodes from now on."""
    turns, stream = [], local._local.decoder.stream

    def spy(prompt, choice, guide, **options):
        turns.append((guide, choice))
        return stream(prompt, choice, guide=guide, **options)

    local._local.decoder.stream = spy
    return turns


def only(*names):
    return md.specified(*names, max_calls=1, max_thinking=0, steer=True)


ANSWER = md.none(max_calls=1, max_thinking=0)


def ring(bell: Literal["front", "back"]) -> str:
    """Ring a bell.

    Args:
        bell: Which one.
    """
    return "Ding."


def knock() -> str:
    """Knock."""
    raise RuntimeError("Nobody is in.")


@pytest.mark.parametrize(
    ("module", "extra"),
    [("smolagents",) * 2, ("pydantic_ai", "pydantic-ai"), ("vllm",) * 2, ("mlx_lm", "mlx-lm")],
)
def test_a_missing_extra_is_named(monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"maskdecode.hosts.{module}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install '\.\[{extra}\]'"):
        importlib.import_module(f"maskdecode.hosts.{module}")


@pytest.mark.parametrize("module", ["smolagents", "pydantic_ai", "_shared/local"])
def test_framework_adapters_use_only_the_public_api(module):
    public = {"maskdecode": md.__all__, "maskdecode.agent": md.agent.__all__}
    plumbing = ("maskdecode.models.worker", "maskdecode.agent.observations", "maskdecode.spec.dependencies")
    plumbing += tuple(f"maskdecode.agent.{name}" for name in ("attempts", "notices", "policy", "wanted"))
    plumbing += ("maskdecode.runtime.reports.refusals",)
    for node in ast.walk(ast.parse((Path(md.__file__).parent / "hosts" / f"{module}.py").read_text())):
        match node:
            case ast.ImportFrom(module=source) if source.startswith("maskdecode"):
                if not source.startswith(("maskdecode.hosts.", *plumbing)):
                    assert {alias.name for alias in node.names} <= set(public.get(source, ()))
            case ast.Attribute(value=ast.Name(id="md")):
                assert node.attr in md.__all__
            case ast.Attribute(attr=name) if name.startswith("_") and not name.endswith("__"):
                assert ast.unparse(node.value) == "self"


@pytest.mark.parametrize("module", ["smolagents", "pydantic_ai"])
def test_a_name_in_place_of_a_model_is_refused(module, tiny_tokenizer):
    pytest.importorskip(module)
    with pytest.raises(md.MaskdecodeError, match="AutoModelForCausalLM"):
        importlib.import_module(f"maskdecode.hosts.{module}").MaskedModel("gpt2", tiny_tokenizer)


class TestOutlines:
    @pytest.fixture(autouse=True)
    def outlines(self):
        return pytest.importorskip("outlines")

    def test_repeated_and_batched_calls(self, outlines, model, tiny_tokenizer):
        tokenizer = copy.deepcopy(tiny_tokenizer)  # outlines changes its padding
        guide = md.compile(TOOLS, tokenizer)
        processor = guide.processor(only("browser_open"))
        generator = outlines.Generator(outlines.from_transformers(model, tokenizer), processor=processor)
        texts = [generator(question, max_new_tokens=99) for question in ("a", "a", "bb")]
        texts += generator.batch(["a", "a longer one"], max_new_tokens=99, do_sample=True)
        assert [[call.name for call in guide.parse(text).calls] for text in texts] == [["browser_open"]] * 5

    def test_example(self, smol_model, smol_tokenizer):
        replies = example("outlines_generator")(smol_model, copy.deepcopy(smol_tokenizer))
        assert [[(call.name, call.errors) for call in reply.calls] for reply in replies] == [
            [("get_weather", [])]
        ] * 2


class TestSmolagents:
    @pytest.fixture(autouse=True)
    def smolagents(self):
        return pytest.importorskip("smolagents")

    @pytest.fixture
    def masked(self, model, tiny_tokenizer):
        from maskdecode.hosts.smolagents import MaskedModel

        return lambda **options: MaskedModel(model, tiny_tokenizer, **options)

    @pytest.fixture
    def agent(self, smolagents, masked):
        templates = {**smolagents.EMPTY_PROMPT_TEMPLATES, "system_prompt": "Be brief."}
        tools = [smolagents.tool(ring), smolagents.tool(knock)]
        return lambda **options: smolagents.ToolCallingAgent(
            tools, masked(**options), templates, verbosity_level=-1, max_steps=3
        )

    def test_example(self, smol_model, smol_tokenizer):
        agent = example("smolagents_agent")(smol_model, smol_tokenizer)
        steps = agent.memory.steps[1:]
        assert [step.tool_calls[0].name for step in steps] == ["get_weather", "final_answer"]
        assert steps[-1].is_final_answer
        assert isinstance(steps[-1].tool_calls[0].arguments["answer"], str)
        assert agent.model.stats.reused >= steps[0].token_usage.input_tokens - 10

    def test_the_policy_sees_failures_and_successes(self, agent):
        seen = []
        policy = recording(seen, only("knock"), only("ring"), ANSWER)
        result = agent(policy=policy, finish=True, max_new_tokens=80).run("Get in.", return_full_result=True)
        assert result.state == "success"
        assert seen == [
            Event("user"),
            *(Event("call", "knock"), Event("failure", "knock")),
            *(Event("call", "ring"), Event("success", "ring")),
        ]

    def test_tool_choice(self, smolagents, masked):
        tools, messages = [smolagents.tool(ring), smolagents.tool(knock)], [{"role": "user", "content": "Hi"}]
        local = masked(tool_choice=only("knock"), policy=lambda events: md.auto(exclude=["ring"]))
        (call,) = local.generate(messages, tools_to_call_from=tools).tool_calls
        assert (call.function.name, call.function.arguments) == ("knock", {})
        with pytest.raises(md.ChoiceError, match="no reply is both"):
            local.generate(messages, tools_to_call_from=tools, tool_choice={"type": "tool", "name": "ring"})

    def test_a_policy_can_exclude_the_answer(self, agent):
        runner = agent(policy=lambda events: md.auto(exclude=["final_*"]), max_new_tokens=1)
        turns = spy_on(runner.model)
        runner.run("Get in.", max_steps=1)
        guide, choice = turns[0]
        assert guide.allowed(choice) == ("ring", "knock")

    @pytest.mark.parametrize("value", ['"a"', "5", "[true]", '{"a": null}'])
    def test_an_input_of_any_type_takes_any_value(self, smolagents, masked, value):
        def keep(item: Any) -> str:
            """Keep something.

            Args:
                item: What to keep.
            """

        turns = spy_on(local := masked(max_new_tokens=1))
        local.generate([{"role": "user", "content": "Hi"}], tools_to_call_from=[smolagents.tool(keep)])
        ((guide, choice),) = turns
        call = f'<tool_call>\n{{"name": "keep", "arguments": {{"item": {value}}}}}\n</tool_call>'
        assert all(map(guide.matcher(choice).accept, encode(guide, call)))

    def test_the_model_tells_its_width_and_its_ends(self, tiny_tokenizer):
        from maskdecode.hosts.smolagents import MaskedModel

        model, own = random_llama(tiny_tokenizer), tiny_tokenizer.convert_tokens_to_ids("<|im_start|>")
        model.generation_config.eos_token_id = [own]
        for options, ends in [({}, {own, tiny_tokenizer.eos_token_id}), ({"eos_token_ids": own}, {own})]:
            turns = spy_on(local := MaskedModel(model, tiny_tokenizer, compile_options=options))
            local.generate([{"role": "user", "content": "Hi"}], max_new_tokens=1)
            ((guide, _),) = turns
            assert guide.vocab_size == model.config.vocab_size
            assert set(guide.eos_token_ids) - {tiny_tokenizer.pad_token_id} == ends

    def test_an_unfinished_call_is_reported_and_not_run(self, agent):
        runner = agent(tool_choice=only("ring"), max_new_tokens=6)
        runner.run("Get in.", max_steps=1)
        assert "max_new_tokens" in str(runner.memory.steps[1].error)
        assert runner.memory.steps[1].tool_calls is None

    def test_a_request_without_tools_is_text_up_to_the_stop(self, masked):
        local = masked(policy=lambda events: md.required(), tool_choice=ANSWER, max_new_tokens=20)
        messages = [{"role": "user", "content": "Plan."}]
        whole = local.generate(messages).content
        stop = next(letter for letter in whole[3:] if letter.isascii())
        assert local.generate(messages, stop_sequences=[stop]).content == whole.partition(stop)[0]

    @pytest.mark.parametrize(
        ("policy", "message"),
        [(lambda events: None, "returned None"), (md.Policy({"a": only("rign")}), "ring")],
    )
    def test_a_bad_policy_is_refused_before_decoding(self, smolagents, masked, policy, message):
        local = masked(policy=policy)
        with pytest.raises(md.ChoiceError, match=message):
            local.generate([{"role": "user", "content": "Hi"}], tools_to_call_from=[smolagents.tool(ring)])
        assert local.stats.passes == 0

    def test_bad_input(self, masked):
        with pytest.raises(md.MaskdecodeError, match="temprature"):
            masked(temprature=1)
        with pytest.raises(md.ChoiceError, match="lambda events"):
            masked(policy=md.required())
        with pytest.raises(md.MaskdecodeError, match="text only"):
            masked().generate([{"role": "user", "content": [{"type": "image", "image": None}]}])


class TestPydanticAi:
    @pytest.fixture(autouse=True)
    def pydantic_ai(self):
        return pytest.importorskip("pydantic_ai")

    @pytest.fixture
    def masked(self, model, tiny_tokenizer):
        from maskdecode.hosts.pydantic_ai import MaskedModel

        return lambda **options: MaskedModel(model, tiny_tokenizer, **options)

    def test_example(self, smol_model, smol_tokenizer):
        result = example("pydantic_ai_agent")(smol_model, smol_tokenizer)
        first, second = (message for message in result.all_messages() if message.kind == "response")
        assert [call.tool_name for call in first.tool_calls + second.tool_calls] == [
            "get_weather",
            "final_result",
        ]
        assert type(result.output).__name__ == "Forecast"
        assert second.usage.cache_read_tokens >= first.usage.input_tokens - 10

    def test_the_policy_sees_failures_and_successes(self, pydantic_ai, masked):
        def knock() -> str:
            raise pydantic_ai.ModelRetry("Nobody is in.")

        seen = []
        local = masked(policy=recording(seen, only("knock"), only("ring"), ANSWER))
        agent = pydantic_ai.Agent(local, tools=[ring, knock], output_type=bool, instructions="Be brief.")
        assert agent.run_sync("Get in.").output in (True, False)
        assert seen == [
            Event("user"),
            *(Event("call", "knock"), Event("failure", "knock")),
            *(Event("call", "ring"), Event("success", "ring")),
        ]

    def test_only_the_user_makes_user_events(self, pydantic_ai, masked):
        seen, refusals = [], [pydantic_ai.ModelRetry("Once more.")]
        local = masked(policy=recording(seen, *[ANSWER] * 3), max_new_tokens=8, finish=True)
        agent = pydantic_ai.Agent(local, tools=[ring])

        @agent.output_validator
        def refuse_once(text: str) -> str:
            if refusals:
                raise refusals.pop()
            return text

        history = agent.run_sync("<pyai:retry_feedback>Mine.</pyai:retry_feedback>").all_messages()
        reminder = pydantic_ai.ModelRequest([pydantic_ai.SystemPromptPart("Be brief.")])
        agent.run_sync("Again.", message_history=[*history, reminder])
        assert [event.kind for event in seen] == ["user", "text", "text", "user"]

    def test_tool_choice(self, pydantic_ai, masked):
        from pydantic_ai.direct import model_request_sync
        from pydantic_ai.models import ModelRequestParameters
        from pydantic_ai.settings import ToolOrOutput

        turns = spy_on(local := masked(max_new_tokens=1))
        a, b, z = (pydantic_ai.ToolDefinition(name=name) for name in "abz")
        for tool_choice, outputs, expected in [
            (None, [], (True, "ab")),
            ("auto", [z], (False, "abz")),
            ("none", [], (True, "")),
            ([], [z], (False, "z")),
            ("required", [z], (False, "ab")),
            (["b"], [z], (False, "b")),
            (ToolOrOutput(["b"]), [], (True, "b")),
            (ToolOrOutput(["b"]), [z], (False, "bz")),
        ]:
            parameters = ModelRequestParameters(
                function_tools=[a, b],
                output_tools=outputs,
                output_mode="tool" if outputs else "text",
                allow_text_output=not outputs,
            )
            model_request_sync(
                local,
                [pydantic_ai.ModelRequest.user_text_prompt("Hi")],
                model_settings={"tool_choice": tool_choice},
                model_request_parameters=parameters,
            )
            guide, choice = turns.pop()
            assert (choice.mode in ("auto", "none"), "".join(guide.allowed(choice))) == expected, tool_choice

    def test_settings_reach_the_mask(self, pydantic_ai, masked):
        turns = spy_on(local := masked())
        unset = dict.fromkeys(["max_tokens", "stop_sequences", "temperature"])
        settings = {"parallel_tool_calls": False, "thinking": False, **unset}
        pydantic_ai.Agent(local, output_type=bool).run_sync("Well?", model_settings=settings)
        assert [choice for _, choice in turns] == [md.specified("final_result", max_calls=1, max_thinking=0)]

    def test_streaming_and_sampling(self, pydantic_ai, masked):
        agent = pydantic_ai.Agent(masked(), output_type=bool)
        settings = {"temperature": 0.7, "parallel_tool_calls": False, "thinking": False}
        assert agent.run_stream_sync("Well?", model_settings=settings).get_output() in (True, False)

    def test_only_text_is_read(self, pydantic_ai, masked):
        image = pydantic_ai.BinaryContent(b"\x89PNG", media_type="image/png")
        with pytest.raises(md.MaskdecodeError, match="text only"):
            pydantic_ai.Agent(masked()).run_sync(["What is this?", image])
