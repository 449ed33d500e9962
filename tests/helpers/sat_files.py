"""CogVideoX's files and configs as SAT writes them."""

import torch
import yaml

FIRST_STAGE_CONFIG = """
target: vae_modules.autoencoder.VideoAutoencoderInferenceWrapper
params:
  cp_size: 1
  ckpt_path: cogvideox-5b-sat/vae/3d-vae.pt
  ignore_keys: [loss]
  loss_config:
    target: torch.nn.Identity
  regularizer_config:
    target: vae_modules.regularizers.DiagonalGaussianRegularizer
  encoder_config:
    target: vae_modules.cp_enc_dec.ContextParallelEncoder3D
    params: &network
      double_z: true
      z_channels: 16
      resolution: 256
      in_channels: 3
      out_ch: 3
      ch: 128
      ch_mult: [1, 2, 2, 4]
      attn_resolutions: []
      num_res_blocks: 3
      dropout: 0.0
      gather_norm: true
  decoder_config:
    target: vae_modules.cp_enc_dec.ContextParallelDecoder3D
    params:
      <<: *network
      gather_norm: false
"""


# With CogVideoX's 32 norm groups, which a file cannot state.
SMALL = {"ch": 32, "ch_mult": [1, 1, 2], "num_res_blocks": 1, "z_channels": 4}


def first_stage_config(path, **network):
    config = yaml.safe_load(FIRST_STAGE_CONFIG)
    config["params"]["ckpt_path"] = path and str(path)
    for name in ("encoder_config", "decoder_config"):
        config["params"][name]["params"].update(network)
    return config


def write_sat_file(path, tensors):
    torch.save({"state_dict": {**tensors, "loss.logvar": torch.zeros(())}}, path)
    return path
