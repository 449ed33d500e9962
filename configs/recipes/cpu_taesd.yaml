# A TAESD for an image VAE, from scratch, on one CPU core.
#   --base configs/recipes/cpu_taesd.yaml args.teacher=stabilityai/sd-vae-ft-mse args.train_data=clips
# With bfloat16 instructions, deepspeed.bf16.enabled=true brings it to about half an hour.
args:
  experiment_name: cpu_taesd
  student: taesd
  student_crop: 48
  student_encoder_interval: 8
  teacher_pool: 896
  teacher_reuse: 64
  train_iters: 7168
  warmup: 0.02
  lr_decay_style: linear
  ema_decay: 0.99
  num_workers: 0
  log_interval: 128
  eval_interval: 512
  eval_iters: 1
  save_interval: 512

model:
  loss_config:
    target: sgm.training.losses.AutoencoderLoss
    params:
      pixel_config:
        target: sgm.training.terms.RMSELoss
      kl_weight: 0.0

data:
  target: sgm.data.ClipDataset
  params:
    num_frames: 1
    size: [128, 128]
    short_sides: [128, 160, 224, 320]
    horizontal_flip: true
    vertical_flip: true
    shuffle_channels: true
    jitter: 0.35

deepspeed:
  train_batch_size: 8
  gradient_clipping: 1.0
  optimizer:
    target: sgm.training.soap.SOAP
    params:
      lr: 2.5e-3
      weight_decay: 0.04
