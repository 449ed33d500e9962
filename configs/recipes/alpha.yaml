# Give any model of RGB a fourth channel. Its encoder trains too, so the latents change.
#   --base configs/recipes/alpha.yaml args.load=MODEL args.train_data=clips
# Put opaque clips among those with mattes, or the model forgets them.
args:
  experiment_name: alpha
  alpha: true
  train_iters: 10000
  warmup: 0.05
  ema_decay: 0.99
  num_workers: 4
  checkpoint_activations: true
  eval_interval: 500
  save_interval: 500
  param_groups:
    - match: [encoder.conv_in.*, decoder.conv_out.*]  # their weights for alpha start at zero
      lr: 2.0e-3

model:
  loss_config:
    target: sgm.training.losses.AutoencoderLoss
    params:
      pixel_config:
        target: sgm.training.terms.RMSELoss
      kl_weight: 1.0e-6

data:
  target: sgm.data.ClipDataset
  params:
    num_frames: 17
    size: [256, 256]
    horizontal_flip: true

deepspeed:
  train_batch_size: 8
  train_micro_batch_size_per_gpu: 1
  gradient_clipping: 1.0
  bf16:
    enabled: true
  optimizer:
    target: sgm.training.soap.SOAP
    params:
      lr: 1.0e-4
      betas: [0.9, 0.95]
      precondition_frequency: 10
      max_precondition_dim: 256
