# The quick run. Without args.train_data it trains on synthetic clips.
args:
  experiment_name: quick
  train_iters: 400
  warmup: 0.05
  lr_decay_ratio: 0.02
  ema_decay: 0.99
  log_interval: 20
  eval_interval: 200
  eval_iters: 4
  save_interval: 200

model:
  loss_config:
    target: sgm.training.losses.AutoencoderLoss
    params:
      pixel_config:
        target: torch.nn.L1Loss
      kl_weight: 1.0e-6

data:
  target: sgm.data.ClipDataset
  params:
    num_frames: 9
    size: [64, 64]

deepspeed:
  train_batch_size: 8
  gradient_clipping: 1.0
  zero_optimization:
    stage: 0
  optimizer:
    target: torch.optim.AdamW
    params:
      lr: 4.0e-3
      betas: [0.9, 0.95]
      weight_decay: 0.0
      fused: true
