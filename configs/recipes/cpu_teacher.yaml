# The ten-minute recipe with a larger decoder, and as many steps as then fit. It is a teacher for cpu_student.yaml.
#   --base configs/recipes/cpu_10min.yaml configs/recipes/cpu_teacher.yaml args.train_data=clips
args:
  experiment_name: cpu_teacher
  train_iters: 1300

model:
  params:
    decoder_config:
      params: {ch: 256, num_res_blocks: 6}
