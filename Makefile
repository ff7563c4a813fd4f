# Every target calls cargo with the same profile and packages, so that nothing is compiled twice.
CARGO_FLAGS := --release --workspace --locked
BIN := $(or $(CARGO_TARGET_DIR),target)/release
export PEERS ?= $(HOME)/.cache/rlhf-peers
DEMO := runs/demo

.PHONY: build demo test test-real lint bench experiments schemas fixtures

build:
	cargo build $(CARGO_FLAGS)

demo: build
	$(BIN)/rlhf-data prepare imdb --sample --model distilbert/distilgpt2 --out $(DEMO).parquet
	$(BIN)/rlhf-train --data $(DEMO).parquet

test: build
	cargo test $(CARGO_FLAGS)

# One at a time, because a PyTorch oracle takes several gigabytes.
test-real: build
	benches/peers/setup trl
	cargo test $(CARGO_FLAGS) --test real -- --ignored --test-threads 1 --nocapture

lint:
	cargo fmt --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	benches/peers/setup lint
	$(PEERS)/lint/bin/ruff check
	$(PEERS)/lint/bin/ruff format --check
	$(PEERS)/lint/bin/mypy

bench: build
	benches/peers/setup trl trl-prm trl-ppo fast
	$(BIN)/rlhf-bench $(ARGS)

experiments: build
	PATH="$(abspath $(BIN)):$$PATH" benches/experiments $(ARGS)

schemas:
	WRITE_SCHEMAS=1 cargo test $(CARGO_FLAGS) --test schemas

fixtures: build
	benches/peers/setup trl
	$(PEERS)/trl/bin/python fixtures/make_models.py
	$(PEERS)/trl/bin/python fixtures/make_tokenizers.py
	$(PEERS)/trl/bin/python fixtures/make_runs.py $(BIN)/rlhf-train
