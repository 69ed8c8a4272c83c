CARGO ?= cargo
PREFIX ?= /usr/local
CARGO_TARGET_DIR ?= target
RELEASE = $(CARGO_TARGET_DIR)/release
export PREFIX DESTDIR

.PHONY: build deps lint test test-all semver licenses bench-adapter soak loom

build: $(RELEASE)/built

# A stamp, so that `sudo make install` after `make` needs no cargo.
$(RELEASE)/built: Cargo.lock $(shell find Cargo.toml src crates -name '*.rs' -o -name Cargo.toml)
	$(CARGO) build --release --locked -p bnxt-re-cli -p bnxt-re-preload -p bnxt-re-provider
	touch $@

deps:
	scripts/install-deps

lint: deps
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets --all-features -- -D warnings
	RUSTDOCFLAGS="-D warnings" $(CARGO) doc --workspace --all-features --no-deps

# The lints, every test of the libraries, a quick cut of the tests with real programs, and one guest.
test: lint
	$(CARGO) test --workspace --all-features
	scripts/test-driver quick

# The same, with the full matrix of programs, chips and providers.
test-all: lint semver licenses
	BNXT_RE_TEST_ALL=1 $(CARGO) test --workspace --all-features
	scripts/test-driver quick

# No public item of the last release is gone or changed.
semver:
	scripts/semver

# Every dependency has a license that deny.toml allows.
licenses:
	scripts/licenses

# Ten million mixed requests on every profile, with loss, errors and resets.
soak:
	BNXT_RE_SOAK_REQUESTS=10000000 $(CARGO) test --test api soak::under_loss -- --nocapture

# Every interleaving of the hand-offs between poster, poller and destroyer.
loom:
	$(CARGO) test -p bnxt-re-loom

# The software adapter between two processes, beside loopback TCP.
bench-adapter: deps
	$(CARGO) bench -p bnxt-re-cli --bench adapter

.PHONY: fuzz test-driver test-kernel test-arm64 test-valgrind

# Five minutes for each fuzz target.
fuzz:
	scripts/fuzz

# Linux's own bnxt_en and bnxt_re on `bnxt-re pci`, on Debian's kernels in QEMU.
test-driver: deps
	scripts/test-driver

# The kernel commands against Soft-RoCE, on Debian's kernels in QEMU.
test-kernel:
	scripts/test-kernel

# A cross-build, its barriers, and the core tests under qemu-user.
test-arm64:
	scripts/test-arm64

# The C programs, with the provider and the adapter inside them, under valgrind.
test-valgrind: deps
	$(CARGO) test --workspace --all-features --test provider valgrind -- --ignored

.PHONY: install uninstall deb portable test-install

install: build
	scripts/install $(RELEASE)

uninstall:
	scripts/install --remove

deb: build
	scripts/deb $(RELEASE) $(CARGO_TARGET_DIR)/deb

# A build for glibc 2.28 and later, for container images.
portable:
	scripts/build-portable $(CARGO_TARGET_DIR)/portable

# Each way to install and to depend on the last commit, tried with the checkout gone.
test-install: deps
	scripts/test-install

.PHONY: bench bench-instructions bench-docs

BENCH = $(CARGO) bench --workspace --all-features --bench

# What post and poll cost: stock, our C provider, the Rust layers and a bare loop.
bench: deps
	$(BENCH) comparison

# Fails if a path runs more instructions than docs/performance.md records.
bench-instructions: deps
	$(BENCH) instructions

# Rewrites the figures and the chart of docs/performance.md. The machine should be idle.
bench-docs: deps
	$(BENCH) comparison -- --record
	$(BENCH) instructions -- --record
