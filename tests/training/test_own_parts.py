"""A user's own loss term, regulariser, data set and discriminator, as docs/extending.md gives them."""

import re

import numpy as np

from tests.helpers.paths import ROOT
from tests.helpers.training import QUICK, TINY, assert_identical, curves, everything_saved, train


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)


def test_the_four_examples_train_together_and_resume(tmp_path, monkeypatch):
    (tmp_path / "my_parts.py").write_text("\n\n".join(blocks("python")))
    monkeypatch.syspath_prepend(tmp_path)
    files = [tmp_path / f"{index}.yaml" for index in range(4)]
    for file, text in zip(files, blocks("yaml"), strict=True):
        file.write_text(text)
    for seed in range(2):
        np.save(
            tmp_path / f"{seed}.npy",
            np.random.default_rng(seed).integers(256, size=(8, 16, 16, 3), dtype="u1"),
        )

    shrink = [word for word in TINY if not word.startswith("data.")]
    for name, steps in (("unbroken", 3), ("resumed", 1), ("resumed", 3)):
        words = f"args.train_data={tmp_path}", "args.lr_decay_iters=3", f"args.train_iters={steps}"
        train(tmp_path / name, *words, files=[*QUICK, *files], shrink=shrink)
        if steps == 1:
            first = everything_saved(tmp_path / name)
    state = everything_saved(tmp_path / "resumed")
    assert_identical(state, everything_saved(tmp_path / "unbroken"))
    for name in ("loss/terms.preview.term.to_rgb.weight", "adversarial/discriminator.2.weight"):
        assert not state[name].equal(first[name])
    last = {tag: values[3] for tag, values in curves(tmp_path / "unbroken").items()}
    assert last["train/preview"] > 0 and last["train/regularizer/commitment"] > 0 and last["train/hinge"] > 0
