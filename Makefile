# Which server a task gets: any, or a version from conda-forge, as in SERVER=valkey-server=9.
SERVER = server
# Extra arguments for run, test and bench.
ARGS =

WITH = tools/with.sh
CRATES = Cargo.toml $(wildcard fuzz/Cargo.toml)
SCRIPTS = .ci/run $(wildcard tools/*.sh)

.PHONY: help run test check test-all lint format docs bench corpus clients

help: ## List the tasks
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

run: ## Serve on 127.0.0.1:6380 in front of a throwaway server, fetched if there is none
	$(WITH) $(SERVER) -- cargo run --release -- --sandbox $(ARGS)

test: ## Run the tests against a real server, fetched if there is none
	$(WITH) $(SERVER) -- cargo test $(ARGS)

check: lint ## What CI runs: lint, and test on Redis 7.0 and 8 (needs micromamba and Chromium)
	$(WITH) redis-server=7.0 -- cargo test --locked
	$(WITH) redis-server=8 -- cargo test --locked
	$(WITH) redis-server=8 -- cargo test --locked --test browser
	$(WITH) redis-server=8 promtool -- cargo test --locked --test promtool

test-all: ## Test on Redis 6.2, 7.0 and 8 and on Valkey 9 (needs micromamba)
	$(WITH) redis-server=6.2 -- cargo test --locked
	$(WITH) redis-server=7.0 -- cargo test --locked
	$(WITH) redis-server=8 -- cargo test --locked
	$(WITH) valkey-server=9 -- cargo test --locked

# --all-targets leaves out the tests that are marked `test = false`, hence the second clippy.
lint: ## Run rustfmt, clippy and shellcheck
	for crate in $(CRATES); do \
		cargo fmt --manifest-path $$crate --check && \
		cargo clippy --manifest-path $$crate --all-targets -- -D warnings || exit 1; \
	done
	cargo clippy --test '*' -- -D warnings
	shellcheck $(SCRIPTS)

format: ## Format the Rust code
	for crate in $(CRATES); do cargo fmt --manifest-path $$crate || exit 1; done

docs: ## Write docs/rules.md from the rules' own text
	cargo build --quiet
	cargo run --quiet -- rules --markdown > docs/rules.md

bench: ## Compare with twemproxy, HAProxy and a direct connection (Linux; ARGS=--help for more)
	$(WITH) $(SERVER) nutcracker haproxy -- cargo bench --bench proxies -- $(ARGS)

corpus: ## Judge the Lua scripts that real libraries ship
	tools/corpus.sh

clients: ## Run Celery, BullMQ, Django and other real clients through the default rules (needs npm and pip)
	$(WITH) $(SERVER) -- tools/clients.sh $(ARGS)
