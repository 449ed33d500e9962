# Train an image VAE as a causal video VAE, with time compressed 4 times.
#   --base configs/recipes/inflate.yaml args.load=stabilityai/sd-vae-ft-mse args.train_data=clips
# The values are starting points, not tuned ones.
args:
  experiment_name: inflate
  inflate_time: 4
  train_iters: 100000
  warmup: 0.01
  num_workers: 4
  checkpoint_activations: true
  param_groups:
    - {match: "*.temporal.*.weight", lr: 1.0e-4}
    - {match: "*.temporal.*.blend", lr: 1.0e-3}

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
          start_step: 20000
          weight: 0.1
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
    image_share: 0.1
    horizontal_flip: true

deepspeed:
  train_batch_size: 8
  train_micro_batch_size_per_gpu: 1
  gradient_clipping: 1.0
  bf16:
    enabled: true
  zero_optimization:
    stage: 2
  optimizer:
    target: torch.optim.AdamW
    params:
      lr: 1.0e-5
      betas: [0.9, 0.95]
      weight_decay: 0.0
      fused: true
