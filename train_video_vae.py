"""Train a video VAE: `torchrun --nproc_per_node 2 train_video_vae.py --base configs/*.yaml`."""

from vae_modules.commands.train import main

if __name__ == "__main__":
    main()
