# make            build everything into build/, and leave the CLI at .venv/bin/teesched
# make demo       five jobs on a private Slurm cluster
# make test       the tests; CONTRIBUTING.md lists the slower checks, such as `make test-slow`
# make install    see packaging/rules.mk, which also has `make deb` and `make rpm`
# Each installs the Debian packages that it misses, unless NO_INSTALL=1.

PYTHON ?= /usr/bin/python3
VENV := .venv/bin
RELEASE := target/release
export PYO3_PYTHON := $(CURDIR)/$(VENV)/python

# Copies only what changed, and by renaming, so that a running program keeps its old file.
place = cmp -s $(1) $(2) || { cp $(1) $(2).new && mv $(2).new $(2); }

.PHONY: all rust setup demo test lint bench fuzz clean
# cargo and pytest use every core by themselves.
.NOTPARALLEL:

all: rust

setup:
	@scripts/setup.sh build $(if $(filter-out %client,$(or $(MAKECMDGOALS),all)),plugins) \
		$(if $(filter rpm%,$(MAKECMDGOALS)),rpm) $(if $(filter demo test% bench,$(MAKECMDGOALS)),demo) \
		$(if $(filter test% lint bench,$(MAKECMDGOALS)),test) $(filter lint bench test-nodes test-packages test-slurm,$(MAKECMDGOALS))

$(VENV)/teesched-python: requirements.lock Makefile | setup
	test -x $(VENV)/pip || $(PYTHON) -m venv .venv
	$(VENV)/pip install --quiet --requirement requirements.lock
	printf '%s\n' "$(CURDIR)/predictor" "$(CURDIR)/cli" > "$$($(VENV)/python -c 'import site; print(site.getsitepackages()[0])')/teesched.pth"
	printf '#!%s\nfrom teesched.cli import main\n\nraise SystemExit(main())\n' "$(PYO3_PYTHON)" > $@
	chmod +x $@

rust: $(VENV)/teesched-python
	cargo build --release --workspace
	@mkdir -p build
	@$(call place,$(RELEASE)/libteesched_bindings.so,predictor/teesched/_core.abi3.so)
	@$(call place,$(RELEASE)/libteesched_plugin.a,build/libteesched_plugin.a)
	@$(call place,$(RELEASE)/teesched.h,build/teesched.h)
	@for program in $$(find $(RELEASE) -maxdepth 1 -type f -executable -name 'teesched*' -printf '%f\n'); do \
		$(call place,$(RELEASE)/$$program,build/$$program); done
	@ln -sf ../$(VENV)/teesched-python build/
	@ln -sf teesched-launch build/teesched-try
	@ln -sf ../../build/teesched $(VENV)/

include $(wildcard */rules.mk)

demo: all
	@scripts/demo.sh

# Much of the tests' time goes in waiting for Slurm, hence more workers than cores.
PYTEST_OPTIONS = --numprocesses=3 --dist=loadfile --durations=20 $(PYTEST_ARGS)
# Third-party files. The only Rust tests that are ignored are those that need them.
SAMPLES = $(wildcard ../shared/samples)

test: firmware all
	cargo test --release --workspace --quiet $(if $(SAMPLES),-- --include-ignored)
	@$(if $(SAMPLES),,echo 'SKIPPED: the ignored Rust tests, since ../shared/samples is absent')
	$(VENV)/pytest -m 'not slow' $(PYTEST_OPTIONS)

sources = $(shell find $(1) -name '$(2)' -not -path '*/target/*')
C_FILES = $(call sources,spank_plugin calibration image launcher tests bench,*.[ch])
# clang-tidy would need a kernel's headers for these.
KERNEL_C_FILES = tests/hardware/reports.c

lint: rust $(EDK2_HEADERS)
	cargo fmt --all --check
	cargo clippy --release --workspace --all-targets --features teesched-fuzz/targets -- --deny warnings
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	$(VENV)/python -m mypy.stubtest teesched._core --allowlist predictor/bindings/not-in-stub.txt
	clang-format --dry-run --Werror $(C_FILES)
	printf '%s\n' $(filter-out $(KERNEL_C_FILES) $(FIRMWARE_C_FILES),$(filter %.c,$(C_FILES))) | xargs -P 2 -I {} \
		clang-tidy --quiet {} -- $(PLUGIN_CPPFLAGS) $(FUSE_CPPFLAGS) -I$(RELEASE) $$(mpicc --showme:compile)
	$(LINT_COUNTER)
	$(LINT_FIRMWARE)
	shellcheck .ci/run $(call sources,scripts packaging cli image sealing tests bench,*.sh)

bench: all
	$(VENV)/python bench/run.py

FUZZ_SECONDS ?= 600
fuzz: rust
	tests/fuzz/run.sh $(FUZZ_SECONDS)

clean:
	rm -rf build dist target predictor/teesched/_core.abi3.so
