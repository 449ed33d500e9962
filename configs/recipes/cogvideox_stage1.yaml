# CogVideoX's first stage: from scratch, on 17 frames at 256x256, with images mixed in.
#   --base configs/models/cogvideox.yaml configs/recipes/cogvideox_stage1.yaml args.train_data=clips
# The clip sizes of the two stages are CogVideoX's. The other values are starting points, not tuned ones.
args:
  experiment_name: cogvideox_stage1
  train_iters: 200000
  warmup: 0.005
  num_workers: 4
  checkpoint_activations: true
  eval_interval: 2000
  eval_iters: 32
  save_interval: 1000

model:
  loss_config:
    target: sgm.training.losses.AutoencoderLoss
    params:
      pixel_config:
        target: torch.nn.L1Loss
      kl_weight: 1.0e-6
      perceptual_config:
        target: sgm.training.losses.PerceptualLoss
        params:
          backbone: vgg
          weight: 1.0
      adversarial_config:
        target: sgm.training.adversarial.AdversarialLoss
        params:
          start_step: 5000
          weight: 0.5
          lecam_weight: 0.001
          discriminator_config:
            target: sgm.training.discriminator.PatchDiscriminator
            params:
              ch: 64
              depth: 3

data:
  target: sgm.data.ClipDataset
  params:
    num_frames: 17
    size: [256, 256]
    fps: 8
    image_share: 0.2

deepspeed:
  train_batch_size: 32
  train_micro_batch_size_per_gpu: 1
  gradient_clipping: 1.0
  bf16:
    enabled: true
  zero_optimization:
    stage: 2
  optimizer:
    target: torch.optim.AdamW
    params:
      lr: 1.0e-4
      betas: [0.9, 0.95]
      weight_decay: 1.0e-4
      fused: true
