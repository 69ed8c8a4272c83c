CARGO ?= cargo

.PHONY: build deps lint test test-all bench-adapter

build:
	$(CARGO) build --release --workspace

deps:
	scripts/install-deps

lint: deps
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets --all-features -- -D warnings
	RUSTDOCFLAGS="-D warnings" $(CARGO) doc --workspace --all-features --no-deps

# The lints, every test of the libraries, and a quick cut of the tests with real programs.
test: lint
	$(CARGO) test --workspace --all-features

# The same, with the full matrix of programs, chips and providers.
test-all: lint
	BNXT_RE_TEST_ALL=1 $(CARGO) test --workspace --all-features

# The software adapter between two processes, beside loopback TCP.
bench-adapter: deps
	$(CARGO) bench -p bnxt-re-cli --bench adapter

.PHONY: fuzz test-kernel test-arm64 test-valgrind

# Five minutes for each fuzz target.
fuzz:
	scripts/fuzz

# The kernel commands against Soft-RoCE, on Debian's kernels in QEMU.
test-kernel:
	scripts/test-kernel

# A cross-build, its barriers, and the core tests under qemu-user.
test-arm64:
	scripts/test-arm64

# The C programs, with the provider and the adapter inside them, under valgrind.
test-valgrind: deps
	scripts/install-deps valgrind
	$(CARGO) test --workspace --all-features --test programs valgrind -- --ignored
