# PROFILE=dev builds sooner and runs slower.
PROFILE ?= release
CARGO ?= cargo

BIN = $(or $(CARGO_TARGET_DIR),target)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
INSTALL_DEPENDENCIES = packaging/install-dependencies
CARGO_BUILD = $(CARGO) build --locked --workspace --profile $(PROFILE)

.PHONY: all deps demo test lint clean
.NOTPARALLEL:

all:
	$(CARGO_BUILD)

deps:
	@$(INSTALL_DEPENDENCIES) build demo test lint

demo:
	@$(INSTALL_DEPENDENCIES) build demo
	$(CARGO_BUILD)
	@examples/demo "$(BIN)/uhca"

# `cargo test` alone does not build the library and the binaries that the end-to-end tests run.
test:
	@$(INSTALL_DEPENDENCIES) build demo test
	$(CARGO_BUILD)
	$(CARGO) test --locked --workspace --profile $(PROFILE) --no-fail-fast

lint:
	@$(INSTALL_DEPENDENCIES) build lint
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	git grep -lzE --untracked '^#!.*[/ ](ba)?sh$$' -- ':!*.md' ':!*.rs' | xargs -0 shellcheck

clean:
	$(CARGO) clean
