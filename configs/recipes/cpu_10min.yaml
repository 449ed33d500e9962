# A VAE with 16 channels at 4x8x8, from scratch, in ten minutes on two CPU cores.
#   torchrun --nproc_per_node 2 train_video_vae.py --base configs/recipes/cpu_10min.yaml args.train_data=clips
args:
  experiment_name: cpu_10min
  train_iters: 3800
  warmup: 0.01
  lr_decay_style: linear
  ema_decay: 0.99
  num_workers: 0
  log_interval: 200
  eval_interval: 1000
  eval_iters: 4
  save_interval: 1000

model:
  target: vae_modules.autoencoder.VideoAutoencoder
  params:
    encoder_config:
      target: vae_modules.compact.CompactEncoder
      params:
        ch: 96
        num_res_blocks: 3
        z_channels: 16
        patch_size: [4, 8]
    decoder_config:
      target: vae_modules.compact.CompactDecoder
      params:
        ch: 128
        num_res_blocks: 3
        z_channels: ${...encoder_config.params.z_channels}
        patch_size: ${...encoder_config.params.patch_size}
  loss_config:
    target: sgm.training.losses.AutoencoderLoss
    params:
      pixel_config:
        target: sgm.training.terms.RMSELoss
      kl_weight: 1.0e-7

data:
  target: sgm.data.ClipDataset
  params:
    num_frames: 9
    size: [64, 64]
    short_sides: [64, 96, 128, 192]
    horizontal_flip: true
    vertical_flip: true
    reverse_time: true
    jitter: 0.35
    cache_bytes: 500_000_000

deepspeed:
  train_batch_size: 12
  gradient_clipping: 1.0
  optimizer:
    target: sgm.training.soap.SOAP
    params:
      lr: 5.0e-3
      weight_decay: 0.04
