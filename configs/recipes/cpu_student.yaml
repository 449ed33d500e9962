# A student for cpu_teacher.yaml, in five minutes on two CPU cores.
#   --base configs/recipes/cpu_10min.yaml configs/recipes/cpu_student.yaml args.teacher=runs/cpu_teacher args.train_data=clips
args:
  experiment_name: cpu_student
  train_iters: 2400

model:
  params:
    decoder_config:
      params: {ch: 96, num_res_blocks: 2}
