# Fine-tune the decoder of any model. The latents stay bit-identical, so its diffusion models still work.
#   --base configs/recipes/finetune_decoder.yaml args.load=MODEL args.train_data=clips
# The rate and the perceptual weight did best in short runs on released weights: see docs/quality.md.
args:
  experiment_name: finetune_decoder
  decoder_only: true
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
      kl_weight: 0.0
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
      lr: 3.0e-6
      betas: [0.9, 0.95]
      weight_decay: 0.0
      fused: true
