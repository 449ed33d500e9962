"""The nodes in a real ComfyUI server. `make comfyui-check` runs this; `make test` does not."""
