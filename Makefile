PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
CSRC := $(wildcard sat/sgm/kernels/cpu/csrc/*)
DEMO := runs/demo
# A file stays on one worker, since its tests share launches.
WORKERS ?= -n 2 --dist loadfile

.PHONY: install demo test test-full lint bench gpu-check comfyui-check

install: $(INSTALLED)

$(INSTALLED): requirements.txt pyproject.toml $(CSRC)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -r requirements.txt
	$(BIN)/pip install --no-deps --editable .
	touch $@

demo: $(INSTALLED)
	$(BIN)/torchrun --standalone --nproc_per_node 2 train_video_vae.py --base configs/*.yaml \
		plan.time=2 args.save=$(DEMO)
	$(BIN)/python -m sgm.data.synthetic $(DEMO)/unseen.mp4 --seed 1000 --size 192 --overwrite
	$(BIN)/python sample_video.py --load $(DEMO) --input $(DEMO)/unseen.mp4 \
		--output $(DEMO)/side_by_side.mp4 --side-by-side --overwrite

test: $(INSTALLED)
	$(BIN)/pytest $(WORKERS) -m "not full" $(ARGS)

test-full: $(INSTALLED)
	$(BIN)/pytest $(WORKERS) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CSRC)
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

# Sets nothing up: any Python with the sampling dependencies, diffusers and pytest will do.
gpu-check:
	PYTHONPATH=sat$${PYTHONPATH:+:$$PYTHONPATH} $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# COMFYUI is ComfyUI's folder, and COMFYUI_PYTHON the Python that it runs on.
COMFYUI_PYTHON ?= $(PYTHON)
comfyui-check: $(INSTALLED)
	$(if $(COMFYUI),,$(error Give ComfyUI's folder: make comfyui-check COMFYUI=/path/to/ComfyUI))
	COMFYUI="$(COMFYUI)" COMFYUI_PYTHON="$(COMFYUI_PYTHON)" $(BIN)/pytest -s tests/comfyui_server/check.py $(ARGS)
