"""A DeepSpeed JSON file in place of the `deepspeed` section."""

import json

import pytest

from sgm.config import load_config
from sgm.errors import UserError
from sgm.training.settings import BatchShape, DeepSpeedSettings, Float16, Zero

TYPICAL = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.5,
    "steps_per_print": 7,
    "wall_clock_breakdown": False,
    "zero_allow_untested_optimizer": True,
    "optimizer": {"type": "Adam", "params": {"lr": 2e-5, "weight_decay": 0.01, "torch_adam": True}},
    "fp16": {
        "enabled": True,
        "loss_scale": 0,
        "initial_scale_power": 12,
        "hysteresis": 2,
        "min_loss_scale": 4,
    },
    "flops_profiler": {"enabled": False, "profile_step": 1},
    "zero_optimization": {
        "stage": 2,
        "reduce_bucket_size": 2e8,
        "allgather_partitions": True,
        "offload_optimizer": {"device": "none", "pin_memory": True},
        "stage3_max_live_parameters": 1e9,
    },
}


@pytest.fixture
def read(tmp_path):
    """The config that a JSON file gives over the quick run's, which has a batch of 8 and a rate of 0.004."""

    def read(contents, *before, encoding="utf-8"):
        path = tmp_path / "ds.json"
        path.write_text(contents if isinstance(contents, str) else json.dumps(contents), encoding)
        return load_config(["configs/*.yaml"], [*before, f"deepspeed={path}"])

    return read


def settings(config):
    return config.section("deepspeed", DeepSpeedSettings)


def test_every_key_of_a_typical_file_takes_effect(read):
    config = read(TYPICAL)
    params = {"lr": 2e-5, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.01, "fused": True}
    assert settings(config) == DeepSpeedSettings(
        train_micro_batch_size_per_gpu=2,
        gradient_accumulation_steps=3,
        gradient_clipping=0.5,
        zero_optimization=Zero(2, reduce_bucket_size=200_000_000),
        fp16=Float16(True, initial_scale_power=12, hysteresis=2, min_loss_scale=4),
        optimizer={"target": "torch.optim.AdamW", "params": params},
    )
    assert settings(config).batch_shape(4) == BatchShape(2, 3, 4) and config.get("args.log_interval") == 7


def test_auto_and_absent_keys_keep_the_configs_values_and_overrides_win(read):
    file = {"train_batch_size": "auto", "bf16": {"enabled": "auto"}, "gradient_clipping": 2}
    file["optimizer"] = {"type": "adam", "params": {"lr": "auto"}}
    result = settings(read(file, "deepspeed.gradient_clipping=3"))
    assert (result.train_batch_size, result.optimizer["params"]["lr"], result.gradient_clipping) == (
        8,
        4e-3,
        3,
    )


@pytest.mark.parametrize(
    ("optimizer", "target"),
    [({"type": "Adam", "params": {"adam_w_mode": False}}, "Adam"), ({"type": "sgd"}, "SGD")],
)
def test_an_optimizers_type_names_pytorchs_class(read, optimizer, target):
    assert read({"optimizer": optimizer}).target("deepspeed.optimizer")["target"] == f"torch.optim.{target}"


def test_a_yaml_file_can_name_it_and_its_precision_replaces_an_earlier_one(tmp_path, write):
    (tmp_path / "ds.json").write_text('{"fp16": {"enabled": true}}')
    result = settings(load_config(["configs/recipes/distill.yaml", write(f"deepspeed: {tmp_path}/ds.json")]))
    assert result.fp16.enabled and not result.bf16.enabled


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_reads_what_deepspeed_reads(read, encoding):
    text = '{\r\n\t// a comment\r\n\t"train_batch_size": 4,\r\n\t"bf16": {"enabled": true,},\r\n}'
    result = settings(read(text, encoding=encoding))
    assert result.train_batch_size == 4 and result.bf16.enabled


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            {
                "scheduler": {"type": "WarmupLR"},
                "zero_optimization": {"cpu_offload": True},
                "amp": {"enabled": True},
            },
            r"(?s)scheduler\.type: set args\.warmup.*cpu_offload: only false.*amp\.enabled",
        ),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, r"offload_optimizer\.device"),
        ({"zero_optimization": {"stage": 3}}, r"ds\.json: deepspeed\.zero_optimization\.stage is 3"),
        ({"optimizer": {"type": "OneBitAdam"}}, 'optimizer.type is "OneBitAdam"'),
        ({"optimizer": {"type": "Adam", "params": {"freeze_step": 1}}}, r"ds\.json.*freeze_step"),
        ({"train_batch_size": "many"}, r"ds\.json.*train_batch_size must be"),
        ('{"gradient_clipping": 1, "gradient_clipping": 2}', "gradient_clipping twice"),
        ('{"train_batch_size": 4', "not valid JSON"),
        ("[1]", "not a DeepSpeed config"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, contents, message):
    with pytest.raises(UserError, match=message):
        config = read(contents)
        settings(config)
        config.target("deepspeed.optimizer")
