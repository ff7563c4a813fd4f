# Every target calls cargo with the same profile and packages, so that nothing is compiled twice.
CARGO_FLAGS := --release --workspace --locked
BIN := $(or $(CARGO_TARGET_DIR),target)/release
export PEERS ?= $(HOME)/.cache/rlhf-peers
# What `cuda` and `mpi` ask for applies to the targets beside them too, as in `make cuda demo`.
FEATURES := $(if $(filter cuda gpu-bundle dist test-dist,$(MAKECMDGOALS)),--features cuda) $(if $(filter mpi,$(MAKECMDGOALS)),--features mpi)
DEMO := runs/demo

.PHONY: build cuda mpi dist gpu-bundle demo test test-cuda test-mpi test-real test-dist lint licences aarch64 bench experiments generated fixtures

build:
	cargo build $(CARGO_FLAGS) $(FEATURES)

# Needs no CUDA toolkit: the libraries are found, and the kernels compiled, when the program runs.
cuda: build

# Needs an MPI with its headers, and libclang. `make cuda mpi` is for several GPUs.
mpi: build

dist: cuda
	benches/peers/setup packaging
	rm -rf dist
	packaging/build $(BIN) dist

gpu-bundle: cuda
	benches/peers/setup trl
	rm -rf gpu-bundle
	benches/gpu/bundle $(BIN)/rlhf-train gpu-bundle

demo: build
	$(BIN)/rlhf-data prepare imdb --sample --model distilbert/distilgpt2 --out $(DEMO).parquet
	$(BIN)/rlhf-train --data $(DEMO).parquet

test: build
	cargo test $(CARGO_FLAGS)

# The CUDA path on an emulated GPU. Needs a C++20 compiler, and fetches NVRTC.
test-cuda:
	benches/peers/setup nvrtc
	cargo build $(CARGO_FLAGS) --features emulator
	LD_LIBRARY_PATH=$$(echo $(PEERS)/nvrtc/lib/python*/site-packages/nvidia/cu13/lib) \
	  cargo test $(CARGO_FLAGS) --features emulator --test operations --test families --test train

# Needs Open MPI, and for two hosts iproute2 and root.
test-mpi:
	cargo build $(CARGO_FLAGS) --features emulator,mpi
	cargo test $(CARGO_FLAGS) --features emulator,mpi --test train -- cluster launcher

# Two at a time on any machine, because a PyTorch oracle takes several gigabytes.
test-real: build
	benches/peers/setup trl
	cargo test $(CARGO_FLAGS) --test real -- --ignored --test-threads 2 --nocapture

test-dist: dist
	packaging/try dist $(BIN)/..

licences:
	cargo deny --locked check licenses

aarch64:
	if timeout 60 rustup target add aarch64-unknown-linux-gnu; then \
	  cargo check $(CARGO_FLAGS) --features cuda --target aarch64-unknown-linux-gnu; \
	else echo "skipped: this toolchain has no aarch64 target"; fi

lint:
	cargo fmt --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	cargo clippy $(CARGO_FLAGS) --features cuda -- -D warnings
	cargo clippy $(CARGO_FLAGS) --features emulator,mpi --all-targets -- -D warnings
	benches/peers/setup lint
	$(PEERS)/lint/bin/ruff check
	$(PEERS)/lint/bin/ruff format --check
	$(PEERS)/lint/bin/mypy

bench: build
	benches/peers/setup trl trl-prm trl-ppo fast
	cargo build $(CARGO_FLAGS) $(FEATURES) --example rlhf-bench
	$(BIN)/examples/rlhf-bench $(ARGS)

experiments: build
	PATH="$(abspath $(BIN)):$$PATH" benches/experiments $(ARGS)

generated:
	WRITE_GENERATED=1 cargo test $(CARGO_FLAGS) --test generated

fixtures: build
	benches/peers/setup trl
	$(PEERS)/trl/bin/python fixtures/make_models.py
	$(PEERS)/trl/bin/python fixtures/make_tokenizers.py
	$(PEERS)/trl/bin/python fixtures/make_checkpoints.py
	$(PEERS)/trl/bin/python fixtures/make_prompts.py
	$(PEERS)/trl/bin/python fixtures/make_runs.py $(BIN)/rlhf-train
	$(PEERS)/trl/bin/python fixtures/make_methods.py $(BIN)/rlhf-train
