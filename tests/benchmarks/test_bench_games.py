"""The TextWorld benchmark, on a tiny model that follows a script. A stand-in takes the place of the game."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from support.agent_models import call_text, random_model, record_inputs, scripted_model

from bench.agent import common, games, quests, report
from bench.agent.branching import BranchingLane
from bench.agent.lockstep import Lockstep
from maskdecode.models.backends.transformers.cache import CachedModel


class Cellar:
    """A TextWorld environment that is won by taking the key and then eating the pear."""

    def reset(self):
        self._left = ["take key", "eat pear"]
        return self._state("")

    def step(self, command):
        is_right = command == self._left[0]
        if is_right:
            del self._left[0]
        return self._state("Done.\n> -= Cellar =-" if is_right else "No."), 0, not self._left

    def _state(self, feedback):
        return SimpleNamespace(
            description="A cellar.",
            objective="Take the key, and eat the pear.",
            admissible_commands=self._left[:1],
            feedback=feedback,
            won=not self._left,
        )


@pytest.fixture
def run(tmp_path, monkeypatch, tiny_tokenizer):
    """Runs the benchmark on a script, and gives the text of all that the model was fed."""

    def one_lane(self, work, jobs, lanes):
        for job in jobs:
            work(job, CachedModel(self._model))

    # The scripted model reads its context off an ordinary cache.
    monkeypatch.setattr(Lockstep, "__init__", lambda self, model: setattr(self, "_model", model))
    monkeypatch.setattr(Lockstep, "run", one_lane)
    monkeypatch.setattr(games, "BranchingLane", lambda lane: lane)
    monkeypatch.setattr(quests, "open_game", lambda quest: nullcontext(quests.Game(Cellar())))
    monkeypatch.setattr(quests, "SIZES", {"short": quests.Size(1, 2, 2, 2), "long": quests.Size(1, 2, 2, 3)})

    def run(turns, *options):
        model = scripted_model(tiny_tokenizer, *turns)
        passes = record_inputs(model)
        monkeypatch.setattr(common, "load", lambda args: (model, tiny_tokenizer))
        games.main(["--out", str(tmp_path), "--log", str(tmp_path / "log"), *options])
        return "".join(map(tiny_tokenizer.decode, passes))

    return run


def saved_arms(folder):
    return [json.loads(line)["arms"] for line in (folder / "agent-games.jsonl").read_text().splitlines()]


def test_each_arm_meets_an_inadmissible_command_in_its_own_way(run, tmp_path):
    turns = [call_text("act", command=command) for command in ("dance", "take key", "eat pear")]
    run(turns, "--prompts", "1", "--long", "0")
    ((unmasked, retried, refused, steered),) = (arms.values() for arms in saved_arms(tmp_path))
    assert (unmasked["commands"], unmasked["inadmissible"]) == (["dance", "take key"], 1)
    assert retried["commands"] == refused["commands"] == steered["commands"] == ["take key", "eat pear"]
    assert steered["passes"] < retried["passes"] < refused["passes"]
    assert retried["prefilled"] == refused["prefilled"] > steered["prefilled"] > 100

    assert run(turns, "--prompts", "1", "--long", "0") == ""  # it resumes, and nothing is left
    page = report.filled("<!-- bench:games.short --><!-- /bench -->", tmp_path)
    assert "| no mask | 0 of 1 | 0% to 79% |  |  | 50% | 0% |" in page
    assert "| `values`, `steer` | 1 of 1 | 21% to 100% | 1, 0 | 1 | 0% | 0% |" in page


def test_a_step_without_a_call_is_spent(run, tmp_path):
    run([call_text("act", command="dance")], "--prompts", "1", "--long", "0")
    (arms,) = saved_arms(tmp_path)
    assert [len(arm["commands"]) for arm in arms.values()] == [2, 0, 0, 2]


def test_the_plan_is_recited_and_results_are_varied(run, tmp_path, monkeypatch):
    monkeypatch.setattr(Cellar, "step", lambda self, command: (self._state("No."), 0, False))
    turns = [call_text("update_plan", plan="Key first."), call_text("act", command="take key")]
    fed = run(turns, "--prompts", "0", "--long", "1")
    (arms,) = saved_arms(tmp_path)
    assert fed.count("(todo.md):\nKey first.") == 2
    assert arms["neither"]["prefilled"] < arms["`Variation`"]["prefilled"]
    assert arms["neither"]["prefilled"] < arms["`Plan`"]["prefilled"] < arms["both"]["prefilled"]


def test_a_branching_lane_feeds_no_prefix_twice(tiny_tokenizer):
    model, found, fed = random_model(tiny_tokenizer, vocab_size=400), {}, []
    jobs = [
        [(1, 2, 3, 4, 5), (1, 2, 6, 7), (1, 2, 3, 4, 5, 8), (1, 2, 6, 7, 9)],
        [(9, 9), (1, 2, 6, 7, 9, 3)],  # the lane still holds the last job's end
    ]
    expected = {ids: model(torch.tensor([ids])).logits[0, -1:] for job in jobs for ids in job}

    def work(job, lane):
        branching = BranchingLane(lane)
        for ids in job:
            fed.append(ids[branching.rewind(ids[:-1]) :])
            found[ids] = branching.feed(fed[-1], 1)

    Lockstep(model).run(work, jobs, 1)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert fed == [(1, 2, 3, 4, 5), (6, 7), (8,), (9,), (9, 9), (3,)]


def test_the_statistics_have_their_textbook_values():
    assert games.wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert games.sign_test(1, 9) == games.sign_test(9, 1) == 22 / 1024
    assert games.sign_test(0, 0) == games.sign_test(3, 3) == 1


def test_a_real_game_is_won_by_its_quest():
    pytest.importorskip("textworld")
    with quests.open_game(quests.Quest("short", 1)) as game:
        assert "go south" in game.reset().admissible and "close the bureau" in game.objective
        assert not game.step("go south").is_over
        assert game.step("close bureau").won
        assert "close bureau" not in game.reset().admissible
