# PROFILE=dev builds sooner and runs slower.
PROFILE ?= release
CARGO ?= cargo

BIN = $(or $(CARGO_TARGET_DIR),target)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
INSTALL_DEPENDENCIES = packaging/install-dependencies
CARGO_BUILD = $(CARGO) build --locked --workspace --profile $(PROFILE)

.PHONY: all deps demo test test-guest bench lint clean
.NOTPARALLEL:

all:
	$(CARGO_BUILD)

deps:
	@$(INSTALL_DEPENDENCIES) build demo test guest lint

demo:
	@$(INSTALL_DEPENDENCIES) build demo
	$(CARGO_BUILD)
	@examples/demo "$(BIN)/uhca"

# `cargo test` alone does not build the library and the binaries that the end-to-end tests run.
test:
	@$(INSTALL_DEPENDENCIES) build demo test
	$(CARGO_BUILD)
	$(CARGO) test --locked --workspace --profile $(PROFILE) --no-fail-fast

# Built here and run in one boot of a guest. TESTS=bond runs only the tests with that in their name.
test-guest:
	@$(INSTALL_DEPENDENCIES) build demo test guest
	$(CARGO_BUILD)
	$(CARGO) test --locked --workspace --profile $(PROFILE) --test guest \
		--config 'target."cfg(unix)".runner="tests/guest/runner"' -- $(TESTS)

# BENCH names the sections to run, such as BENCH=events. Without it, all run.
bench:
	@$(INSTALL_DEPENDENCIES) build demo test
	$(CARGO_BUILD)
	$(CARGO) bench --locked -p uhca-tests --bench speed --profile $(PROFILE) -- $(BENCH)

lint:
	@$(INSTALL_DEPENDENCIES) build lint
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) clippy --locked --workspace --test guest -- -D warnings
	git grep -lzE --untracked '^#!.*[/ ](ba)?sh$$' -- ':!*.md' ':!*.rs' | xargs -0 shellcheck

clean:
	$(CARGO) clean
