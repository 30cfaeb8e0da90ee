# PROFILE=dev builds sooner and runs slower.
PROFILE ?= release
CARGO ?= cargo
# The packages and the demo build only the command, the daemon and the library.
CRATES ?= --workspace
# The packages set this to `true`: their build dependencies are the package manager's business.
INSTALL_DEPENDENCIES ?= packaging/install-dependencies

TARGET_DIR = $(or $(CARGO_TARGET_DIR),target)
BIN = $(TARGET_DIR)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
CARGO_BUILD = $(CARGO) build --locked $(CRATES) --profile $(PROFILE)
GUEST_TEST = $(CARGO) test --locked --workspace --profile $(PROFILE) --test guest \
	--config 'target."cfg(unix)".runner="tests/guest/runner"'
# `make test` leaves out the tests with these in their name, which put the machine under load.
STRESS_TESTS = faults::memcheck faults::sanitizers faults::scarcity faults::slow_peers ten_thousand
# The Debian suite with the newest kernel.
NEWEST_SUITE ?= trixie-backports
# Debian 12 has no ruff, and its rules change from one release to the next.
RUFF_VERSION = 0.17.8
MYPY_VERSION = 2.5.0
LINT_VENV = $(TARGET_DIR)/ruff-$(RUFF_VERSION)-mypy-$(MYPY_VERSION)
RUFF = "$(LINT_VENV)/bin/ruff"

.PHONY: all deps demo test test-stress test-guest test-current soak fuzz bench lint clean
.PHONY: install uninstall check-config packages test-packages
.NOTPARALLEL:

all:
	@$(INSTALL_DEPENDENCIES) build
	$(CARGO_BUILD)

deps:
	@$(INSTALL_DEPENDENCIES) build demo test guest fuzz bench lint packages test-packages

demo: CRATES = -p uhca -p uhca-plugin
demo:
	@$(INSTALL_DEPENDENCIES) build demo
	$(CARGO_BUILD)
	@examples/demo "$(BIN)/uhca"

# `cargo test` alone does not build the library and the binaries that the end-to-end tests run.
# Many of those mostly wait, so a few more run at once than there are CPUs.
# TESTS=events:: runs only the tests with that in their name.
test: export RUST_TEST_THREADS ?= $(shell echo $$(($$(nproc) + 2)))
test:
	@$(INSTALL_DEPENDENCIES) build demo test
	$(CARGO_BUILD)
	$(CARGO) test --locked --workspace --profile $(PROFILE) --no-fail-fast -- \
		$(or $(TESTS),$(addprefix --skip ,$(STRESS_TESTS)))

test-stress:
	$(MAKE) test TESTS='$(STRESS_TESTS)'

# Built here and run in a guest: all on the kernel of the host's Debian release, and those of adoption
# again on the newest. TESTS=bond runs only the tests with that in their name, on both kernels.
# The tests of `machines` run here, and boot guests of their own.
test-guest:
	@$(INSTALL_DEPENDENCIES) build demo test guest
	$(CARGO_BUILD)
	$(GUEST_TEST) -- $(TESTS)
	GUEST_SUITE=$(NEWEST_SUITE) $(GUEST_TEST) -- $(or $(TESTS),adoption::)
	$(CARGO) test --locked --workspace --profile $(PROFILE) --test machines -- $(TESTS)

# Debian 13's and conda-forge's programs on the built tree. `make test-packages` runs the same on the
# DEBs. TESTS=suite runs only that part; tests/packages/current lists them.
test-current:
	@$(INSTALL_DEPENDENCIES) build demo test test-packages
	$(CARGO_BUILD)
	tests/packages/current "$(BIN)" $(TESTS)

# BENCH names the sections to run, such as BENCH=events. Without it, all run. BENCH=host:send_lat
# picks rows of host or wire by a part of their name, and ROUNDS=9 sets how often each of those runs.
bench:
	@$(INSTALL_DEPENDENCIES) build demo test guest bench
	$(CARGO_BUILD)
	$(CARGO) bench --locked -p uhca-tests --bench speed --profile $(PROFILE) -- $(BENCH)

# docs/guide/install.md lists PREFIX, DESTDIR and the other directories. Under sudo nothing is built:
# root seldom has the toolchain, and would leave its own files in the checkout.
install: $(if $(SUDO_USER),,all)
install uninstall:
	@$(INSTALL_DEPENDENCIES) build
	BIN="$(BIN)" packaging/install $@

check-config:
	"$(BIN)/uhca-eventd" --config packaging/system/uhca.toml --check

packages:
	@$(INSTALL_DEPENDENCIES) build packages
	packaging/build dist

# TESTS=deb runs only that part; tests/packages/run lists them.
test-packages: packages
	@$(INSTALL_DEPENDENCIES) demo test guest test-packages
	tests/packages/run $(TESTS)

# The same SEED gives the same faults. Without one it is drawn, and printed.
soak:
	@$(INSTALL_DEPENDENCIES) build demo
	$(CARGO_BUILD)
	$(CARGO) test --locked --workspace --profile $(PROFILE) --test soak -- '$(or $(SECONDS),60)' $(SEED)

# Every target in turn, or the one that TARGET names, for SECONDS each.
fuzz:
	@$(INSTALL_DEPENDENCIES) build fuzz
	tests/fuzz/run $(or $(SECONDS),300) $(TARGET)

lint:
	@$(INSTALL_DEPENDENCIES) build lint
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) clippy --locked --workspace --test guest --test machines -- -D warnings
	cp Cargo.lock tests/fuzz/libfuzzer/
	$(CARGO) fmt --manifest-path tests/fuzz/libfuzzer/Cargo.toml --check
	$(CARGO) clippy --manifest-path tests/fuzz/libfuzzer/Cargo.toml --target-dir "$(TARGET_DIR)" \
		--no-default-features -- -D warnings
	git grep -lzE --untracked '^#!.*[/ ](ba)?sh$$' -- ':!*.md' ':!*.rs' | xargs -0 shellcheck -x
	test -x "$(LINT_VENV)/bin/ruff" || { python3 -m venv --clear "$(LINT_VENV)" && \
		"$(LINT_VENV)/bin/python" -m pip install --quiet --only-binary :all: \
		ruff==$(RUFF_VERSION) mypy==$(MYPY_VERSION) pytest; }
	git ls-files -zco --exclude-standard '*.py' | xargs -0 $(RUFF) check --no-cache
	git ls-files -zco --exclude-standard '*.py' | xargs -0 $(RUFF) format --check --no-cache
	"$(LINT_VENV)/bin/mypy" --strict --cache-dir=/dev/null packaging/vendor.py examples/pytest/conftest.py

clean:
	$(CARGO) clean
