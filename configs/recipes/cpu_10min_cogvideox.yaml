# A small CogVideoX, from scratch on two CPU cores. It also resumes a run of cpu_10min.yaml that holds a CogVideoX.
#   torchrun --nproc_per_node 2 train_video_vae.py --base configs/recipes/cpu_10min_cogvideox.yaml args.train_data=clips
args:
  experiment_name: cpu_10min
  train_iters: 1400
  warmup: 0.02
  lr_decay_ratio: 0.02
  ema_decay: 0.99
  num_workers: 0
  log_interval: 100
  eval_interval: 400
  eval_iters: 4
  save_interval: 400

model:
  target: vae_modules.autoencoder.VideoAutoencoder
  params:
    encoder_config:
      target: vae_modules.cp_enc_dec.ContextParallelEncoder3D
      params:
        ch: 32
        ch_mult: [1]
        num_res_blocks: 1
        z_channels: 16
        temporal_compress_times: 4
        norm_groups: 1
        norm_window: frame
        patch_size: [4, 8]
        linear_shortcut: true
    decoder_config:
      target: vae_modules.cp_enc_dec.ContextParallelDecoder3D
      params:
        ch: ${...encoder_config.params.ch}
        ch_mult: ${...encoder_config.params.ch_mult}
        num_res_blocks: ${...encoder_config.params.num_res_blocks}
        z_channels: ${...encoder_config.params.z_channels}
        temporal_compress_times: ${...encoder_config.params.temporal_compress_times}
        norm_groups: ${...encoder_config.params.norm_groups}
        norm_window: ${...encoder_config.params.norm_window}
        patch_size: ${...encoder_config.params.patch_size}
        linear_shortcut: ${...encoder_config.params.linear_shortcut}
  loss_config:
    target: sgm.training.losses.AutoencoderLoss
    params:
      pixel_config:
        target: torch.nn.MSELoss
      kl_weight: 1.0e-8

data:
  target: sgm.data.ClipDataset
  params:
    num_frames: 9
    size: [64, 64]
    short_sides: [96, 128, 192]
    horizontal_flip: true
    vertical_flip: true
    reverse_time: true
    shuffle_channels: true
    jitter: 0.2
    cache_bytes: 500_000_000

deepspeed:
  train_batch_size: 16
  gradient_clipping: 1.0
  optimizer:
    target: torch.optim.AdamW
    params:
      lr: 4.0e-3
      betas: [0.9, 0.95]
      weight_decay: 0.0
      fused: true
