# Give any model a decoder that upscales 2 times. The latents stay bit-identical.
#   --base configs/recipes/upscale.yaml args.load=MODEL args.train_data=clips
# It trains for the least error. For invented texture, give args.upscale=2 to finetune_decoder.yaml instead.
args:
  experiment_name: upscale
  upscale: 2
  train_iters: 10000
  warmup: 0.05
  ema_decay: 0.99
  num_workers: 4
  checkpoint_activations: true
  eval_interval: 500
  save_interval: 500
  param_groups:
    - match: [decoder.conv_out.*]  # its four copies have to grow apart
      lr: 2.0e-3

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
    num_frames: 17
    size: [512, 512]  # the decoder's; the encoder sees half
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
