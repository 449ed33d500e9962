# Stable Diffusion's VAE as a video VAE with time compressed 4 times, on one CPU core.
#   --base configs/recipes/cpu_inflate.yaml args.load=stabilityai/sd-vae-ft-mse args.train_data=clips
# With bfloat16 instructions, deepspeed.bf16.enabled=true brings it to about half an hour.
args:
  experiment_name: cpu_inflate
  inflate_time: 4
  train_iters: 330
  warmup: 0.03
  lr_decay_style: linear
  ema_decay: 0
  num_workers: 0
  log_interval: 10
  eval_interval: 0
  eval_iters: 1
  save_interval: 0
  param_groups:
    # The coarse levels hold most of the weights, whose gradients and updates would take too long.
    - {match: ["encoder.down_blocks.[23].*", "*.mid_block.*", "decoder.up_blocks.[01].*"], frozen: true}
    - {match: ["*norm*", "*.bias"], frozen: false, lr: 1.0e-4}
    - {match: "*.temporal.*.weight", lr: 7.0e-5}
    # At the latents' rate, a quick blend delays the video until it is a still, and no gradient leads back.
    - {match: "*.temporal.*.blend", lr: 2.0e-4}
    - match: ["encoder.temporal.[0-3].blend", "decoder.temporal.[89].blend", "decoder.temporal.1?.blend"]
      lr: 4.0e-3

model:
  loss_config:
    target: sgm.training.losses.AutoencoderLoss
    params:
      pixel_config:
        target: sgm.training.terms.RMSELoss
      kl_weight: 1.0e-7

data:
  target: sgm.data.ClipDataset
  params:
    # Training on small crops alone spoils larger pictures.
    buckets:
      - {frames: 9, size: [80, 80]}
      - {frames: 1, size: [128, 128]}
    short_sides: [128, 160]
    horizontal_flip: true
    reverse_time: true
    shuffle_channels: true
    jitter: 0.2
    cache_bytes: 500_000_000

deepspeed:
  train_batch_size: 1
  gradient_clipping: 1.0
  optimizer:
    target: torch.optim.AdamW
    params:
      lr: 3.0e-5
      betas: [0.9, 0.99]
      weight_decay: 0.0
      fused: true
