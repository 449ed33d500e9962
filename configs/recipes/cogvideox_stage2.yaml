# CogVideoX's second stage: the first stage's model on 161 frames, each clip split across 8 ranks.
#   --base configs/recipes/cogvideox_stage2.yaml args.load=runs/cogvideox_stage1 args.train_data=clips
# The clip sizes of the two stages are CogVideoX's. The other values are starting points, not tuned ones.
args:
  experiment_name: cogvideox_stage2
  load: runs/cogvideox_stage1
  train_iters: 20000
  warmup: 0.01
  num_workers: 4
  checkpoint_activations: true
  eval_interval: 500
  save_interval: 250

plan:
  time: 8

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
          start_step: 0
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
    num_frames: 161
    size: [256, 256]
    fps: 16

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
      lr: 2.0e-5
      betas: [0.9, 0.95]
      weight_decay: 1.0e-4
      fused: true
