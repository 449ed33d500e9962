# Fine-tune any model so that diffusion models learn its latents more easily: see docs/diffusability.md.
#   --base configs/recipes/diffusable_latents.yaml args.load=MODEL args.train_data=clips
# The latents change, so the old model's diffusion models no longer fit.
# docs/quality.md shows what each term does in a short run. The weights for a long one are starting points.
args:
  experiment_name: diffusable_latents
  latent_noise: 0.5
  refit_scale: true
  train_iters: 10000
  warmup: 0.01
  num_workers: 4
  checkpoint_activations: true
  eval_interval: 500
  save_interval: 500

model:
  loss_config:
    target: sgm.training.losses.AutoencoderLoss
    params:
      pixel_config:
        target: torch.nn.L1Loss
      kl_weight: 1.0e-6
      terms:
        alignment:
          target: sgm.training.alignment.AlignmentLoss
          weight: 0.1
          params:
            weights: facebook/dinov2-small
        correlation:
          target: sgm.training.terms.LocalCorrelationLoss
          weight: 0.02
        equivariance:
          target: sgm.training.terms.ScaleEquivarianceLoss
          weight: 0.25
      perceptual_config:
        target: sgm.training.losses.PerceptualLoss
        params:
          backbone: vgg
          weight: 1.0
      adversarial_config:
        target: sgm.training.adversarial.AdversarialLoss
        params:
          start_step: 1000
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
