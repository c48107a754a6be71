# Which server a task gets: any, or a version from conda-forge, as in SERVER=valkey-server=9.
SERVER = server
# Extra arguments for run, test and bench.
ARGS =
# Where the demo serves its dashboard.
HTTP = 127.0.0.1:9380
# How long each fuzz target runs.
FUZZ_SECONDS = 300
# Which seeds the simulation runs.
SEEDS = 100000
FIRST_SEED = 0
# How long the soak test runs.
SOAK_MINUTES = 30

WITH = tools/with.sh
CRATES = Cargo.toml $(wildcard fuzz/Cargo.toml)
# `cargo fmt` cannot find these modules, which a macro declares.
FORMAT_RULES = rustfmt --edition 2024 src/guard/rules/*.rs
SCRIPTS = .ci/run $(wildcard tools/*.sh)
BUILT = $(or $(CARGO_TARGET_DIR),target)/debug
WEB = .tools/web/node_modules/.bin
BIOME = $(WEB)/biome check --indent-style=space --line-width=100 --error-on-warnings

.PHONY: help run cli demo test check test-all lint format docs bench simulate fuzz soak corpus clients

help: ## List the tasks
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

run: ## Serve on 127.0.0.1:6380 in front of a throwaway server, fetched if there is none
	$(WITH) $(SERVER) -- cargo run --release -- --sandbox --config config/respguard.toml $(ARGS)

cli: ## Open redis-cli on the proxy of `make run`
	$(WITH) $(SERVER) -- redis-cli -p 6380 $(ARGS)

demo: ## Show the dashboard on a throwaway server with misbehaving apps
	cargo build --bin respguard --example demo
	RESPGUARD_HTTP=$(HTTP) $(WITH) $(SERVER) -- \
		$(BUILT)/respguard run --sandbox --config examples/demo.toml -- $(BUILT)/examples/demo

test: ## Run the tests against a real server, fetched if there is none
	$(WITH) $(SERVER) -- cargo test $(ARGS)

check: lint ## What CI runs: lint, and test on Redis 7.0 and 8 and Valkey 9 (needs micromamba and Chromium)
	$(WITH) redis-server=7.0 -- cargo test --locked
	$(WITH) redis-server=8 -- cargo test --locked
	$(WITH) valkey-server=9 -- cargo test --locked
	TEST_FEW_RIGHTS=1 $(WITH) redis-server=8 -- cargo test --locked --test it
	$(WITH) redis-server=8 -- cargo test --locked --test browser
	$(WITH) redis-server=8 promtool -- cargo test --locked --test promtool
	$(WITH) redis-server=8 kvrocks=2.14 -- cargo test --locked --test kvrocks

test-all: ## Test on Redis 6.2, 7.0 and 8 and on Valkey 9 (needs micromamba)
	$(WITH) redis-server=6.2 -- cargo test --locked
	$(WITH) redis-server=7.0 -- cargo test --locked
	$(WITH) redis-server=8 -- cargo test --locked
	$(WITH) valkey-server=9 -- cargo test --locked

# --all-targets leaves out the tests that are marked `test = false`, hence the second clippy.
lint: $(WEB) ## Run rustfmt, clippy, shellcheck, tsc and Biome (needs npm)
	for crate in $(CRATES); do \
		cargo fmt --manifest-path $$crate --check && \
		cargo clippy --manifest-path $$crate --all-targets -- -D warnings || exit 1; \
	done
	$(FORMAT_RULES) --check
	cargo clippy --test '*' -- -D warnings
	shellcheck $(SCRIPTS)
	$(WEB)/tsc --allowJs --strict --noEmit --target es2022 templates/live.js
	$(BIOME) templates/live.js templates/style

$(WEB):
	npm install --silent --prefix .tools/web typescript@7.1.2 @biomejs/biome@2.6.12

format: $(WEB) ## Format the code
	$(BIOME) --write templates/live.js templates/style
	for crate in $(CRATES); do cargo fmt --manifest-path $$crate || exit 1; done
	$(FORMAT_RULES)

docs: ## Write docs/rules.md from the rules' own text
	cargo build --quiet
	cargo run --quiet -- rules --markdown > docs/rules.md

bench: ## Compare with twemproxy, HAProxy and a direct connection (Linux; ARGS=--help for more)
	$(WITH) $(SERVER) nutcracker haproxy -- cargo bench --bench proxies -- $(ARGS)

simulate: ## Run the core through many simulated runs with faults (SEEDS=1 FIRST_SEED=n prints one's trace)
	TEST_SEEDS=$(SEEDS) FIRST_SEED=$(FIRST_SEED) \
		cargo test --profile simulate --test simulation -- no_seed_breaks_a_promise --nocapture

# Sanitizers need a nightly compiler, and have little to find where there is no `unsafe`.
fuzz: ## Run each fuzz target for five minutes (needs cargo-fuzz and a C++ compiler)
	targets=$$(cargo fuzz list) && for target in $$targets; do \
		cargo fuzz run --sanitizer none $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -max_len=512 -len_control=0 || exit 1; \
	done

soak: ## Run three proxies under checked load for 30 minutes, with every feature on (Linux)
	SOAK_MINUTES=$(SOAK_MINUTES) $(WITH) $(SERVER) -- cargo test --release --test soak -- --nocapture

corpus: ## Judge the Lua scripts that real libraries ship
	tools/corpus.sh

clients: ## Run Celery, BullMQ, Django and other real clients through the default rules (tools/clients.sh lists what it needs)
	$(WITH) $(SERVER) -- tools/clients.sh $(ARGS)
