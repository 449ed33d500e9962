import pytest
from omegaconf import OmegaConf
from torch import nn

from sgm.config import instantiate_from_config, load_config, load_partial_from_config
from sgm.errors import UserError

LINEAR = {"target": "torch.nn.Linear", "params": {"in_features": 2, "out_features": 3}}
ENCODER = "vae_modules.cp_enc_dec.ContextParallelEncoder3D"
AUTOENCODER = "vae_modules.autoencoder.VideoAutoencoder"


@pytest.mark.parametrize("container", [dict, OmegaConf.create])
def test_a_block_becomes_an_object(container):
    layer = instantiate_from_config(container(LINEAR), out_features=5, bias=False)
    assert isinstance(layer, nn.Linear)
    assert (layer.in_features, layer.out_features, layer.bias) == (2, 5, None)
    assert load_partial_from_config(container(LINEAR))(bias=False).weight.shape == (3, 2)


def test_other_libraries_get_numbers_for_quoted_ones_and_the_rest_as_written():
    params = {
        "in_channels": "2",
        "out_channels": 2,
        "kernel_size": [1, 3],
        "padding": "same",
        "bias": "false",
    }
    layer = instantiate_from_config({"target": "torch.nn.Conv2d", "params": params})
    assert (layer.weight.shape, layer.padding, layer.bias) == ((2, 2, 1, 3), "same", None)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"target": "torch.nn.Linaer"}, "nearest name there is Linear"),
        ({"target": "no_such_package.Model"}, "no module no_such_package"),
        ({"target": "Linear"}, "package.module.Name"),
        ({"target": "math.pi"}, "not a class or a function"),
        ({"params": {}}, "needs a target"),
        ({"target": "torch.nn.ReLU", "parmas": {}}, "nearest valid key is params"),
        ({"target": "torch.nn.ReLU", "params": [1]}, "must be a block"),
        ({"target": "torch.nn.ReLU", "params": {"in_place": True}}, "nearest valid key is inplace"),
        ({"target": "torch.nn.Linear", "params": {"in_features": 2}}, "out_features is required"),
        ("torch.nn.ReLU", "must be a block"),
    ],
)
def test_a_faulty_block_is_refused(block, message):
    with pytest.raises(UserError, match=message):
        instantiate_from_config(block)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ("{ch_mlt: [1]}", r"encoder_config\.params\.ch_mlt\. The nearest valid key is ch_mult"),
        ("{ch: wide}", r"encoder_config\.params\.ch must be a whole number"),
    ],
)
def test_a_mistake_in_nested_params_names_its_file(write, params, message):
    good = write(f"model: {{target: {AUTOENCODER}, params: {{encoder_config: {{target: {ENCODER}}}}}}}")
    bad = write(f"model: {{params: {{encoder_config: {{params: {params}}}}}}}", "bad.yaml")
    with pytest.raises(UserError, match=rf"bad\.yaml: .*{message}"):
        load_config([good, bad]).target("model")
