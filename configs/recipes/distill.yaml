# Distil a fast decoder from any model. The student keeps the teacher's encoder and latent scale.
#   --base configs/recipes/distill.yaml args.teacher=MODEL args.train_data=clips
# The values are starting points, not tuned ones.
args:
  experiment_name: distill
  student_width: 0.25
  teacher_reuse: 8
  train_iters: 50000
  warmup: 0.01
  lr_decay_ratio: 0.02
  num_workers: 4

model:
  loss_config:
    target: sgm.training.losses.AutoencoderLoss
    params:
      pixel_config:
        target: torch.nn.L1Loss
      kl_weight: 0.0
      terms:
        temporal:
          weight: 0.5
          target: sgm.training.terms.TemporalDifferenceLoss

data:
  target: sgm.data.ClipDataset
  params:
    num_frames: 17
    size: [256, 256]
    image_share: 0.1
    horizontal_flip: true

deepspeed:
  train_batch_size: 8
  train_micro_batch_size_per_gpu: 1
  gradient_clipping: 1.0
  bf16:
    enabled: true
  optimizer:
    target: torch.optim.AdamW
    params:
      lr: 5.0e-4
      betas: [0.9, 0.95]
      weight_decay: 0.0
      fused: true
