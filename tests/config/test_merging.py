from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest

from sgm.config import load_config
from sgm.errors import UserError

LINEAR = "data: {target: torch.nn.Linear, params: {in_features: 2, out_features: 3}}"


@dataclass(frozen=True)
class Inner:
    stage: int = 0

    def __post_init__(self):
        if self.stage > 2:
            raise UserError("The stage is too high.")


@dataclass(frozen=True)
class Section:
    steps: int = 1
    rate: float = 0.5
    shuffle: bool = False
    name: str = "run"
    folder: Path | None = None
    sources: list[str] = field(default_factory=list)
    size: int | tuple[int, int] = 8
    memory: str | int | None = None
    style: Literal["cosine", "linear"] = "cosine"
    inner: Inner | None = None


def test_blocks_merge_and_lists_replace(write):
    first = write("args: {a: 1, b: [1, 2], c: {x: 1, y: 1}, d: 1}", "first.yaml")
    second = write("args: {b: [3], c: {y: 2}, d: null}\nplan:", "second.yaml")
    config = load_config([first, second], ["args.a=2", "args.a=3"])
    assert config.get("args") == {"a": 3, "b": [3], "c": {"x": 1, "y": 2}, "d": None}
    origins = [config.origin(f"args.{key}") for key in ("c.x", "c.y", "a")]
    assert origins == [str(first), str(second), "the command line"]


def test_one_file_needs_no_list(write):
    file = write("args: {seed: 3}")
    assert load_config(file).get("args.seed") == load_config(str(file)).get("args.seed") == 3


def test_a_bare_heading_keeps_earlier_keys(write):
    files = [write(LINEAR), write("data:", "a.yaml"), write("data:\n  params:", "b.yaml")]
    assert load_config(files).get("data.params.in_features") == 2


def test_references_see_the_merged_value(write):
    config = load_config([write("args: {name: a, save: 'runs/${args.name}'}")], ["args.name=b"])
    assert config.get("args.save") == "runs/b"


def test_keys_merge_over_a_referenced_block(write):
    file = write("model: {encoder: {a: 1, b: 1}, decoder: '${model.encoder}'}")
    config = load_config([file], ["model.decoder.b=2", "model.encoder.c=3"])
    assert config.get("model") == {"encoder": {"a": 1, "b": 1, "c": 3}, "decoder": {"a": 1, "b": 2, "c": 3}}


def test_a_new_target_starts_with_no_params(write):
    changed = write("data: {target: torch.nn.ReLU}", "changed.yaml")
    repeated = write("data: {target: torch.nn.Linear}", "repeated.yaml")
    assert load_config([write(LINEAR), changed]).get("data") == {"target": "torch.nn.ReLU"}
    assert load_config([write(LINEAR), repeated]).get("data.params.in_features") == 2
    config = load_config([write(LINEAR)], ["data.params.inplace=true", "data.target=torch.nn.ReLU"])
    assert config.get("data.params") == {"inplace": True}


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("steps", "1e4", 10_000),
        ("steps", "'010'", 10),
        ("rate", "2", 2.0),
        ("rate", "30000/1001", 30000 / 1001),
        ("shuffle", "'False'", False),
        ("name", "2024", "2024"),
        ("folder", "runs/a", Path("runs/a")),
        ("sources", "clips", ["clips"]),
        ("size", "[4, 6]", (4, 6)),
        ("memory", "6GiB", "6GiB"),
        ("memory", "1024", 1024),
        ("style", "linear", "linear"),
        ("inner", "{stage: 2}", Inner(2)),
    ],
)
def test_values_take_the_declared_type(key, text, value):
    found = getattr(load_config([], [f"args.{key}={text}"]).section("args", Section), key)
    assert found == value
    assert type(found) is type(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{stesp: 1}", "Unknown key args.stesp. The nearest valid key is steps"),
        ("{inner: {stgae: 1}}", "Unknown key args.inner.stgae. The nearest valid key is stage"),
        ("{inner: {stage: high}}", "args.inner.stage must be a whole number"),
        ("{inner: {stage: 3}}", "The stage is too high"),
        ("{steps: 1.5}", "args.steps must be a whole number"),
        ("{steps: '1e999999999'}", "args.steps must be a whole number"),
        ("{steps: true}", "args.steps must be a whole number"),
        ("{steps: .inf}", "args.steps must be a whole number"),
        ("{steps: }", "args.steps must be a whole number"),
        ("{rate: nan}", "args.rate must be a number"),
        ("{shuffle: 2}", "args.shuffle must be true or false"),
        ("{name: 1.10}", "args.name must be text .in quotes"),
        ("{size: [1, 2, 3]}", "args.size must be a whole number or a list of 2"),
        ("{style: step}", "args.style must be cosine or linear"),
        ("[1]", "args must be a block"),
    ],
)
def test_a_mistake_names_its_key_and_file(write, text, message):
    config = load_config([write("args: {steps: 2}", "good.yaml"), write(f"args: {text}", "bad.yaml")])
    with pytest.raises(UserError, match=f"bad.yaml: {message}"):
        config.section("args", Section)


def test_the_file_named_is_the_one_with_the_mistake(write):
    config = load_config([write("args: {stesp: 2}", "bad.yaml"), write("args: {rate: 1}", "good.yaml")])
    with pytest.raises(UserError, match=r"bad\.yaml"):
        config.section("args", Section)
    assert config.section("args", Section, tolerate=["stesp"]) == Section(rate=1.0)
