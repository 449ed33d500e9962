from pathlib import Path

import pytest

from sgm.config import load_config
from sgm.config.reading import MAX_BYTES, MAX_NESTING, find_configs
from sgm.errors import UserError
from tests.helpers.paths import ROOT

SHIPPED = ROOT / "configs"

CLEAN = "args:\n  rate: 0.0001\n  shuffle: true\n  name: café\n  sizes: [1, 2000]\n"
EXPECTED = {"args": {"rate": 1e-4, "shuffle": True, "name": "café", "sizes": [1, 2000]}}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("0.0001", ".1E-3"),
        CLEAN.replace("true", "True"),
        CLEAN.replace("true", "yes"),
        CLEAN.replace("2000", "2_000"),
        f"---\n# A comment\n{CLEAN}...\n",
    ],
)
def test_yaml_as_people_save_it(write, saved):
    assert load_config([write(saved)]).to_dict() == EXPECTED


@pytest.mark.parametrize("text", ["", "\n", "\ufeff", "# nothing\n", "---\n"])
def test_an_empty_file_changes_nothing(write, text):
    assert load_config([write(CLEAN), write(text, "empty.yaml")]).to_dict() == EXPECTED


@pytest.mark.parametrize("text", ["010", "1:30", "2024-05-01", "2024_05", "0x10"])
def test_text_is_not_mistaken_for_a_number(write, text):
    assert load_config([write(f"args:\n  name: {text}")]).get("args.name") == text


def test_anchors_merge(write):
    config = load_config([write("model:\n  a: &shared {x: 1, y: 2}\n  b: {<<: *shared, y: 3}")])
    assert config.get("model.b") == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        ("-3", -3),
        ("False", False),
        ("null", None),
        ("[a, b c,3]", ["a", "b c", 3]),
        ("{x: 1}", {"x": 1}),
        ("'12'", "12"),
        ("take #2: a=b, 100%.mp4", "take #2: a=b, 100%.mp4"),
        ("*.mp4", "*.mp4"),
    ],
)
def test_override_values(text, value):
    assert load_config([], [f"args.key={text}"]).to_dict() == {"args": {"key": value}}


@pytest.mark.parametrize("override", ["args.seed", "=1", "args..seed=1", "args.data=[a"])
def test_a_malformed_override_is_quoted_back(override):
    with pytest.raises(UserError) as error:
        load_config([], [override])
    assert override in str(error.value)


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12))
ALIAS_TOWER = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(MAX_NESTING))


def nested(line, first="x"):
    """Ten keys, each of which refers ten times to the next."""
    return "".join(f"a{n}: {line(f'${{a{n + 1}}}')}\n" for n in range(9)) + f"a9: {first}\n"


FAULTS = {
    "tab": ("args:\n\tseed: 1", "line 2.*tab"),
    "pasted": ("args:\n  seed:\xa01\n  save: a", "line 3.*no-break spaces"),
    "fenced": ("```yaml\nargs: {}\n```", "line 1.*Markdown"),
    "duplicate": ("args:\n  seed: 1\n  seed: 2", "line 3.*seed is given twice"),
    "unclosed": ("args: [1", "line 1"),
    "two documents": ("args: {}\n---\nplan: {}", "single document"),
    "list": ("- 1", "not a config"),
    "latin-1": ("args:\n  name: café".encode("latin-1"), "line 2.*UTF-8"),
    "binary": (b"\0\0\0 ftypisom", "not valid YAML"),
    "pointer": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS"),
    "python tag": ("args: !!python/name:builtins.print", "python/name"),
    "reference": ("args: {save: '${args.nmae}'}", "args.nmae"),
    "large": ("#" * (MAX_BYTES + 1), "1 MiB"),
    "deep": ("args: " + "[" * 100_000, "32 levels"),
    "alias bomb": (ALIAS_BOMB, "20,000"),
    "alias tower": (ALIAS_TOWER, "32 levels"),
    "nested lists": (nested(lambda reference: [reference] * 10), "a0.0 expand past the limit of 20,000"),
    "nested text": (nested(lambda reference: reference * 10), "a0 expand past the limit of 20,000"),
    "long text": (f"a: {'x' * 100_000}\nb: {'${a}' * 100}", "b expand past"),
    "nested through a block": (
        "b: ${c}\nc: {" + nested(lambda r: f"'{r * 10}',").replace("${", "${b.") + "}",
        "past",
    ),
    "circle": ("a: {x: '${b}'}\nb: {y: '${a}'}", "circle: a.x -> b.y -> a.x"),
    "relative circle": ("a: {b: {c: '${..b}'}}", "circle: a.b.c -> a.b.c"),
    "alias loop": ("args: &a [*a]", r"\*a"),
}


@pytest.mark.parametrize(("text", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_file_is_named_with_its_cause(write, text, cause):
    with pytest.raises(UserError, match=f"config.yaml.*{cause}"):
        load_config([write(text)])


@pytest.mark.parametrize(
    "text",
    ["{a: '${b}', b: '${a}', c: 1}", "{c: '${a.x}', a: '${b}', b: '${a}'}", "{n: a, a: {x: '${${n}}'}}"],
)
def test_a_circle_is_refused_however_it_is_reached(write, text):
    with pytest.raises(UserError, match=r"circle|parent node"):
        load_config([write(text)], ["b.y=1"])


def test_references_within_the_limit_are_read(write):
    text = r"{a: {x: [1, 2], y: '${.x[1]}'}, b: '${a}', c: '${b.y}${b.y}', d: '\${d}', e: '${oc.select:f,3}'}"
    config = load_config([write(text)])
    assert [config.get(key) for key in "bcde"] == [{"x": [1, 2], "y": 2}, "22", "${d}", 3]


def test_nesting_up_to_the_limit_is_read(write):
    config = load_config([write("{a: " * MAX_NESTING + "1" + "}" * MAX_NESTING)])
    assert config.get(".".join("a" * MAX_NESTING)) == 1


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"absent\.yaml: No such file"):
        load_config([tmp_path / "absent.yaml"])


def test_shipped_configs_stand_in_for_missing_local_ones(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = "recipes/cpu_10min.yaml"
    assert [path.resolve() for path in find_configs(f"configs/{recipe}")] == [SHIPPED / recipe]
    assert [path.resolve() for path in find_configs("configs/*.yaml")] == sorted(SHIPPED.glob("*.yaml"))
    assert load_config(["configs/*.yaml"]).get("args.experiment_name") == "quick"
    write("", "configs/mine.yaml")
    assert find_configs("configs/*.yaml") == [Path("configs/mine.yaml")]
