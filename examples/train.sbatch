#!/bin/bash
# Train on a Slurm cluster, with one task for each GPU. The arguments are those of train_video_vae.py:
#   sbatch examples/train.sbatch --base configs/recipes/finetune_decoder.yaml \
#       args.load=MODEL args.train_data=/data/clips args.save=/shared/runs/mine
# Submit it from the checkout, with its environment active. All machines must see args.save and the data.
#SBATCH --job-name=halo-vae
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}  # jobs may share a machine
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
# If the ranks cannot connect, name the interface that joins the machines:
# export GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python train_video_vae.py "$@"
status=$?

# Five minutes before the time limit, the tasks get SIGTERM, save a checkpoint and exit with 143.
# The same command resumes from there.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
