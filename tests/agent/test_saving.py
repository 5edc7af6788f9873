import errno
import hashlib
import json
import os
from pathlib import Path

import pydantic
import pytest
from support.agent_models import call_text, random_model, scripted_model, tool

import maskdecode as md
from maskdecode.agent import Decoder, Variation
from maskdecode.testing import ScriptedModel

TOOLS = [tool("read", path={"type": "string"}), tool("write", path={"type": "string"})]
BOTH = call_text("read", path="a") + "\n" + call_text("write", path="b")
POLICY = md.Policy({"work": md.auto(), "done": md.none()}, [("work", "success read", "done")])

VERSION_1 = Path(__file__).with_name("conversation-v1.json")
"""Written by the first release that could save. Never change it: it must load for good."""


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(TOOLS, tiny_tokenizer)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.json"


def state(conversation):
    events = [(*event, event.arguments, event.result) for event in conversation.events]
    calls = [(call, call.id, call.steered) for call in conversation.open_calls]
    return conversation.ids, events, calls, conversation.messages


def test_a_conversation_loaded_at_any_point_goes_on_as_the_original(tiny_tokenizer, guide, path):
    model = random_model(tiny_tokenizer)
    options = {"system": "Be brief.", "seed": 7, "do_sample": True, "top_k": None, "note_tools": True}
    two_calls = md.required(max_calls=2, values={"*": {"path": ["a", "b"]}}, max_thinking=0, steer=True)
    opening = tiny_tokenizer.encode("<tool_call>")
    moves = [
        lambda each: each.user("Go. \udc80"),
        lambda each: each.step(
            two_calls, sequence_bias=[[opening, 99.0]], suppress_tokens=guide.eos_token_ids
        ),
        lambda each: each.observe(each.open_calls[1], {"size": float("nan"), "big": 2**70}),
        lambda each: each.add_tools([tool("ping")]),
        lambda each: each.observe(each.open_calls[0], KeyError("a")),
        lambda each: each.step(md.specified("ping"), max_new_tokens=4),
        lambda each: each.step(md.none(), max_new_tokens=9),
    ]
    original = md.Conversation(model, guide, variation=Variation(3), **options)
    for move in moves:
        original.save(path)
        json.loads(path.read_text(encoding="ascii"), parse_constant=pytest.fail)
        loaded = md.Conversation.load(path, model, guide)
        assert state(loaded) == state(original)
        move(original), move(loaded)
        assert state(loaded)[:2] == state(original)[:2]  # the ids of new calls are random
    assert os.listdir(path.parent) == [path.name]


def test_a_file_of_version_1_loads_and_goes_on(smol_tokenizer):
    model = scripted_model(smol_tokenizer, BOTH, "Done.")
    guide = md.compile(TOOLS, smol_tokenizer)
    conversation = md.Conversation.load(VERSION_1, model, guide, policy=POLICY)
    assert conversation.ids == json.loads(VERSION_1.read_bytes())["ids"]
    assert conversation.messages[:2] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go."},
    ]
    assert (conversation.events[-1], conversation.events[-1].result) == (("success", "write"), {"size": 2})
    (call,) = conversation.open_calls
    assert (call.name, call.arguments, call.steered[0].path) == ("read", {"path": "b"}, "/path")
    conversation.observe(call, "the text")
    assert POLICY.state(conversation.events) == "done"
    assert conversation.step().text == "Done."
    behind = smol_tokenizer.decode(conversation.ids).rpartition("</tool_call><|im_end|>\n<|im_start|>user\n")[
        2
    ]
    assert behind.index('{"size": 2}') < behind.index("the text") < behind.index('"ping"')


def test_the_checksum_is_as_documented():
    document = json.loads(VERSION_1.read_bytes())
    checksum = document.pop("checksum")
    assert (
        hashlib.sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
        == checksum
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:-20], "damaged.*not JSON"),
        (lambda text: "", "damaged"),
        (lambda text: "[" * 10**5, "damaged"),
        (lambda text: text.replace('"ids": [', '"ids": [1'), "damaged.*checksum"),
        (lambda text: text.replace('"events"', '"evens"'), "damaged.*checksum"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2.*Upgrade"),
        (lambda text: "[]", "not a saved conversation"),
    ],
)
def test_a_bad_file_is_refused_and_left_alone(tiny_tokenizer, guide, path, edit, message):
    conversation = md.Conversation(model := random_model(tiny_tokenizer), guide)
    conversation.user("Go.")
    conversation.save(path)
    path.write_text(edited := edit(path.read_text()))
    with pytest.raises(md.MaskdecodeError, match=message):
        md.Conversation.load(path, model, guide)
    assert path.read_text() == edited


def test_another_tokenizer_or_catalog_is_refused(tiny_tokenizer, smol_tokenizer, guide, path):
    md.Conversation(model := random_model(tiny_tokenizer), guide, system="Hi.", policy=POLICY).save(path)
    with pytest.raises(md.TokenizerError, match="another tokenizer"):
        md.Conversation.load(path, model, md.compile(TOOLS, smol_tokenizer))
    for tools, message in [
        (TOOLS[:1], "lacks 'write'"),
        ([*TOOLS, tool("ping")], "also has 'ping'"),
        ([TOOLS[0], tool("write")], "'write' has changed"),
    ]:
        with pytest.raises(md.ToolError, match=message):
            md.Conversation.load(path, model, md.compile(tools, tiny_tokenizer))
    with pytest.raises(md.MaskdecodeError, match="its own history"):
        md.Conversation.load(path, model, guide, system="Ho.")
    reordered = md.compile(json.loads(path.read_bytes())["tools"][::-1], tiny_tokenizer)
    assert md.Conversation.load(path, model, reordered, policy=POLICY).guide is reordered


def test_a_save_that_fails_leaves_the_old_file(tiny_tokenizer, guide, path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    conversation = md.Conversation(random_model(tiny_tokenizer), guide)
    conversation.save(path)
    before = path.read_bytes()
    conversation.user("Go.")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        conversation.save(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])
    with pytest.raises(FileNotFoundError, match=r"absent/chat\.json"):
        conversation.save(path.parent / "absent" / "chat.json")


def test_a_conversation_can_be_loaded_onto_a_shared_decoder(tiny_tokenizer, guide, path):
    model = random_model(tiny_tokenizer)
    original = md.Conversation(model, guide, seed=1, do_sample=True, cache_bytes=1)
    original.user("Go.")
    original.save(path)
    loaded = md.Conversation.load(path, Decoder(model, guide), guide)
    for each in (original, loaded):
        each.step(md.none(), max_new_tokens=4)
    assert loaded.ids == original.ids


@pytest.mark.parametrize("fixture", ["tiny", "smol"])
def test_a_history_goes_out_and_comes_in_at_any_point(request, fixture):
    tokenizer = request.getfixturevalue(f"{fixture}_tokenizer")
    model, guide = scripted_model(tokenizer, BOTH, "Done."), md.compile(TOOLS, tokenizer)
    original = md.Conversation(model, guide, system="Be brief.")
    original.run("Go.", {"read": lambda path: "text", "write": lambda path: "saved"})
    messages = original.messages
    assert [message["role"] for message in messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "tool",
        "assistant",
    ]
    for end in range(3, 7):
        resumed = md.Conversation(model, guide, messages=messages[:end])
        for call, result in zip(resumed.open_calls, messages[end:], strict=False):
            resumed.observe(call, result["content"])
        if end < 6:
            resumed.step()
        assert state(resumed)[1:] == state(original)[1:]
        resumed.user("More.")
        assert tokenizer.decode(resumed.ids).startswith(tokenizer.decode(original.ids))


def test_a_history_in_anthropics_shape_or_without_ids_gives_events(tiny_tokenizer, guide):
    def events(*messages):
        history = [{"role": "user", "content": "Go."}, *messages]
        return md.Conversation(random_model(tiny_tokenizer), guide, messages=history).events[1:]

    use = {"type": "tool_use", "id": "t1", "name": "read", "input": {"path": "a"}}
    failure = {"type": "tool_result", "tool_use_id": "t1", "content": "No.", "is_error": True}
    found = events({"role": "assistant", "content": [use]}, {"role": "user", "content": [failure]})
    assert found == (("call", "read"), ("failure", "read")) and found[1].arguments == {"path": "a"}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "read", "arguments": {}}}]}
    assert events(call, {"role": "tool", "content": "Yes."}) == (("call", "read"), ("success", "read"))
    assert events({"role": "tool", "content": "Its call was cut off with the start of the history."}) == ()


def test_a_history_keeps_a_broken_call_as_written_and_a_call_without_a_result_open(tiny_tokenizer, guide):
    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in (("read", '{"path": "a"}'), ("write", '{"path": "nu'))
    ]
    history = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "write", "content": "Bad JSON."},
    ]
    conversation = md.Conversation(random_model(tiny_tokenizer), guide, messages=history)
    assert (conversation.messages, conversation.open_calls) == (history, [md.Call("read", {"path": "a"}, "")])
    conversation.observe(conversation.open_calls[0], "The text.")
    context = tiny_tokenizer.decode(conversation.ids)
    assert context.index('"nu') < context.index("The text.") < context.index("Bad JSON.")


def test_a_default_that_is_not_a_number_loads(tiny_tokenizer, path):
    def plot(floor: float = float("nan")):
        pass

    model = ScriptedModel(["Ok."])
    md.Conversation(model, md.compile([plot], tiny_tokenizer)).save(path)
    guide = md.compile([plot], tiny_tokenizer)
    assert md.Conversation.load(path, model, guide).guide is guide


def test_a_save_clears_its_files_old_drafts_and_spoils_no_other_save(guide, path, monkeypatch):
    conversation, other = md.Conversation(ScriptedModel(["Ok."]), guide), path.with_name("other.json")
    with monkeypatch.context() as killed:  # the draft is neither moved nor removed
        killed.setattr(os, "replace", lambda *paths: None)
        killed.setattr(Path, "unlink", lambda *_, **__: None)
        for each in (path, path, other):
            conversation.save(each)
    assert len(os.listdir(path.parent)) == 3

    def save_meanwhile(descriptor):
        monkeypatch.undo()
        md.Conversation(ScriptedModel(["Ok."]), guide).save(path)

    conversation.user("Go.")
    monkeypatch.setattr(os, "fsync", save_meanwhile)
    conversation.save(path)
    assert json.loads(path.read_bytes())["ids"] == conversation.ids and len(os.listdir(path.parent)) == 2
    conversation.save(other)
    assert sorted(os.listdir(path.parent)) == [path.name, other.name]


def test_an_added_tool_comes_back_with_the_same_mask(guide, path):
    def book(arrival: pydantic.NaiveDatetime):
        pass

    conversation = md.Conversation(model := ScriptedModel(["Ok."]), guide)
    conversation.add_tools([book])
    conversation.save(path)
    loaded = md.Conversation.load(path, model, guide).guide
    assert loaded.explain(call_text("book", arrival="2031-05-06T09:30:00")) is None
    assert loaded.explain(call_text("book", arrival="2031-05-06T09:30:00Z")) is not None


def test_a_file_from_before_args_blocks_were_read_still_loads(tiny_tokenizer, path):
    def read(path: str):
        """Reads.

        Args:
            path: Which file.
        """

    guide = md.compile([read], tiny_tokenizer)
    parameters = guide.tools[0].parameters | {"properties": {"path": {"type": "string"}}}
    older = {
        "name": "read",
        "description": "Reads.\n\nArgs:\n    path: Which file.",
        "parameters": parameters,
    }
    model = ScriptedModel(["Hello."])
    saved = md.Conversation(model, md.compile([older], tiny_tokenizer))
    saved.user("Go.")
    saved.save(path)
    assert md.Conversation.load(path, model, guide).ids == saved.ids
