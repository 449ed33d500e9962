"""A run that starts from a trained model: its architecture, its latent scale, and who may resume it."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import vae_modules
from sgm.config import load_config
from sgm.data import ClipDataset
from sgm.errors import UserError
from sgm.runs.checkpoint import Checkpoint
from sgm.runs.folder import list_checkpoints
from tests.helpers.paths import RELEASED, ROOT
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.training import ENCODER, LOSS, QUICK, SMALL_DATA, TINY, assert_identical, train
from tests.helpers.weights import rewritten_record
from vae_modules import load_vae
from vae_modules.regularizers import FSQRegularizer
from vae_modules.weights.export import save_sat
from vae_modules.weights.runs import as_taught

STORED = RELEASED / "training/run"
FSQ = "model.params.regularizer_config="
FSQ += "{target: vae_modules.regularizers.FSQRegularizer, params: {levels: [5, 5]}}"


def tune(save, source, *overrides, steps=0, files=QUICK):
    words = [f"args.load={source}", f"args.train_iters={steps}", "deepspeed.train_batch_size=1"]
    train(save, *words, *overrides, files=files, shrink=SMALL_DATA)
    return load_vae(save)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    tiny_diffusers_model("cogvideox", scaling_factor=0.18215).save_pretrained(folder)
    return folder


@torch.no_grad()
def deviation(vae, training_clips):
    x = torch.stack(list(ClipDataset([training_clips], num_frames=5, size=16).validation_clips(2)))
    return vae.latent_scale.apply(vae.encode(x, sample=False)).std(correction=0).item()


def test_no_steps_need_no_data_and_steps_need_real_data(published, tmp_path, data):
    made, source = tune(tmp_path / "run", published), load_vae(published)
    assert_identical(made.state_dict(), source.state_dict())
    assert made.latent_scale == source.latent_scale and not (tmp_path / "run/clips").exists()
    for save in (tmp_path / "run", tmp_path / "new"):
        with pytest.raises(UserError, match=r"no args\.train_data"):
            tune(save, published, steps=1)
    with pytest.raises(UserError, match=r"no args\.train_data"):
        train(tmp_path / "new", f"args.teacher={published}", shrink=SMALL_DATA)
    with pytest.raises(UserError, match="needs videos to measure on"):
        tune(tmp_path / "new", published, "args.refit_scale=true")
    assert not (tmp_path / "new").exists()
    assert not tune(tmp_path / "run", published, data, steps=1).last_layer.equal(source.last_layer)
    with pytest.raises(UserError, match=r"no args\.train_data"):
        tune(tmp_path / "run", published, "args.allow_new_data=true", steps=2)


def test_weights_that_the_model_does_not_offer_are_refused(published, tmp_path):
    for source, choice in ((published, "args.ema=false"), (STORED, "args.variant=fp16")):
        with pytest.raises(UserError, match=rf"{choice.partition('=')[0]}: only a"):
            tune(tmp_path / "run", source, choice)


def test_a_published_scale_is_kept_and_its_deviation_logged(
    published, tmp_path, data, training_clips, caplog
):
    with caplog.at_level("INFO", "sgm"):
        tuned = tune(tmp_path, published, data, steps=1)
    assert tuned.latent_scale.scaling_factor == 0.18215
    logged = re.findall(r"measured deviation under it is (\S+)\. ", caplog.text)
    assert float(logged[-1]) == pytest.approx(deviation(tuned, training_clips), rel=1e-3)


@pytest.mark.full
def test_an_unknown_scale_stays_unknown_until_asked_for(published, tmp_path, data, training_clips):
    source = load_vae(published)
    save_sat(source, tmp_path / "3d-vae.pt")
    (tmp_path / "model.yaml").write_text(yaml.safe_dump({"model": source.architecture}))
    run = tmp_path / "run", tmp_path / "3d-vae.pt", data
    assert not tune(*run, steps=1, files=[tmp_path / "model.yaml"]).has_latent_scale
    refitted = tune(*run, "args.refit_scale=true", steps=2, files=[tmp_path / "model.yaml"])
    assert deviation(refitted, training_clips) == pytest.approx(1, rel=1e-4)


def test_a_measured_scale_is_measured_again_only_when_the_encoder_trains(tmp_path, data, training_clips):
    scale = load_vae(STORED).latent_scale
    assert tune(tmp_path / "made", STORED, data).latent_scale == scale
    assert tune(tmp_path / "decoder", STORED, data, "args.decoder_only=true", steps=1).latent_scale == scale
    whole = tune(tmp_path / "whole", tmp_path / "decoder", data, steps=1)
    assert whole.latent_scale != scale and deviation(whole, training_clips) == pytest.approx(1, rel=1e-4)


def test_a_run_of_format_1_that_froze_its_encoder_by_groups_did_not_measure_its_scale(tmp_path):
    record = json.loads((STORED / "2/checkpoint.json").read_text())
    record["config"]["args"]["param_groups"] = [{"match": "encoder.*", "frozen": True}]
    (tmp_path / "checkpoint.json").write_text(json.dumps(record))
    origins = [Checkpoint(each).record()["latent_scale"].get("origin") for each in (STORED / "2", tmp_path)]
    assert origins == ["measured", None]


@pytest.mark.parametrize("is_respelt", [False, True])
def test_a_run_of_format_1_resumes_without_its_guessed_scale(published, tmp_path, data, is_respelt):
    source = load_vae(published)
    save_sat(source, tmp_path / "vae.pt")
    (tmp_path / "model.yaml").write_text(yaml.safe_dump({"model": source.architecture}))
    run = tmp_path / "run", tmp_path / "vae.pt", data, "args.decoder_only=true"
    tune(*run, steps=1, files=[tmp_path / "model.yaml"])
    with rewritten_record(list_checkpoints(tmp_path / "run")[0]) as record:
        record["format_version"] = 1
        record["latent_scale"] = {"scaling_factor": 0.18215, "shift_factor": 0.0, "mean": None, "std": None}
        if is_respelt:  # today's config writes out a default
            del record["config"]["model"]["params"]["encoder_config"]["params"]["dropout"]
    assert not tune(*run, steps=2, files=[tmp_path / "model.yaml"]).has_latent_scale
    assert list_checkpoints(tmp_path / "run")[0].folder.name == "2"


def test_a_stored_students_teacher_keeps_its_timestep():
    teacher = load_vae(tiny_diffusers_model("ltx095")).architecture
    records = {"architecture": teacher}, {"architecture": teacher, "teacher_architecture": teacher}
    decoders = [as_taught(teacher, record)["params"]["decoder_config"] for record in records]
    assert decoders[0]["params"]["timestep"] == 0
    assert decoders[1] == teacher["params"]["decoder_config"] != decoders[0]


def test_the_model_section_applies_where_the_weights_fit(tmp_path):
    tuned = tune(tmp_path / "fsq", STORED, FSQ, files=[])
    assert isinstance(tuned.regularizer, FSQRegularizer)
    assert_identical(tuned.state_dict(), load_vae(STORED).state_dict())
    regrouped = tune(tmp_path / "groups", STORED, f"{ENCODER}.norm_groups=1")
    for network in (regrouped.encoder, regrouped.decoder):
        assert (network.params["norm_groups"], network.params["ch"]) == (1, 4)
    with pytest.raises(UserError, match=r"regularizer_config was"):
        tune(tmp_path / "fsq", STORED, files=[])


def test_other_networks_are_refused_and_only_the_unedited_quick_model_yields(tmp_path):
    copy = Path(shutil.copy(ROOT / "configs/model.yaml", tmp_path))
    assert tune(tmp_path / "run", STORED, files=[copy]).architecture == load_vae(STORED).architecture
    copy.write_text(copy.read_text().replace("ch: 32", "ch: 16"))
    for files in ([copy], [*QUICK, ROOT / "configs/models/wan2_1.yaml"]):
        with pytest.raises(UserError, match="`model` section does not fit"):
            tune(tmp_path / "other", STORED, files=files)
    with pytest.raises(UserError, match="keeps its teacher's regularizer_config"):
        train(tmp_path / "other", f"args.teacher={STORED}", FSQ, "args.train_iters=0", files=[], shrink=[])


@pytest.mark.full
def test_another_start_never_resumes_the_run(tmp_path, data):
    train(tmp_path / "first", data, "args.train_iters=0")
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    first = f"args.load={tmp_path / 'first'}"
    train(tmp_path / "run", data, first, "args.train_iters=0")
    train(tmp_path / "run", data, f"args.load={tmp_path / 'run'}", "args.train_iters=1")  # as in SAT
    others = {
        r"args\.load was": [[], [f"args.load={tmp_path / 'second'}"]],
        r"args\.ema was True": [[first, "args.ema=false"]],
        r"load_discriminator was False": [[first, "args.load_discriminator=true"]],
        r"checksum of args\.teacher was": [[first, f"args.teacher={tmp_path / 'second'}"]],
    }
    for message, commands in others.items():
        for words in commands:
            with pytest.raises(UserError, match=message):
                train(tmp_path / "run", data, *words, "args.train_iters=2")
    train(tmp_path / "run", data, first, "args.train_iters=1")


def test_another_loss_goes_on_only_in_a_folder_that_is_named(tmp_path, data, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [*TINY, data, "args.save_interval=1", "args.keep_checkpoints=1"]
    vae_modules.train(load_config(QUICK, [*words, "args.train_iters=1"]))
    other = [*words, f"{LOSS}.kl_weight=0.1", "args.train_iters=3"]
    with pytest.raises(UserError, match=r"another experiment: .*kl_weight.*args\.save=runs/quick"):
        vae_modules.train(load_config(QUICK, other))
    train("runs/quick", *other)
    assert [checkpoint.folder.name for checkpoint in list_checkpoints(Path("runs/quick"))] == ["3", "1"]


def test_a_checkpoint_names_no_folder_of_this_machine(published, tmp_path, training_clips):
    run = tmp_path / "run"
    tune(run, published, f"args.train_data={training_clips}::2", f"args.valid_data={training_clips}")
    for file in (run / "0").iterdir():
        content = file.read_bytes()
        assert not [path for path in (tmp_path, training_clips, published) if path.name.encode() in content]
    assert Checkpoint(run / "0").record()["config"]["args"]["eval_iters"] == 2
