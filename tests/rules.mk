# The workflow tools that the tests run, and the checks that are too slow for `make test`.

WORKFLOW_TOOLS := build/workflows/installed

.PHONY: test-slow test-workflows hardware-tools test-cgroups test-hardware test-nodes test-sealed test-enclaves test-slurm

test-slow: firmware all
	$(VENV)/pytest -m slow $(PYTEST_OPTIONS)

# Snakemake needs older libraries than the project's, hence an environment of its own.
$(WORKFLOW_TOOLS): tests/workflows/requirements.lock | setup
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

test-workflows: all $(WORKFLOW_TOOLS)
	$(VENV)/pytest tests/workflows/snakemake_steps.py tests/workflows/others.py

# tests/network_fs.py asks for this. Two tests may do so at once.
FUSE_CPPFLAGS = -DFUSE_USE_VERSION=312 $$(pkg-config --cflags fuse3)
build/network-fs: $(wildcard tests/network_fs/*.[ch])
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -O2 -Wall -Wextra -Wshadow -Werror -D_GNU_SOURCE $(FUSE_CPPFLAGS) \
		-o $@.$$$$ $(filter %.c,$^) $$(pkg-config --libs fuse3) && mv $@.$$$$ $@

IN_HOST := PYTHONPATH=tests $(VENV)/python tests/hardware/host.py

hardware-tools: all
	$(VENV)/python tests/hardware/tools.py

test-cgroups: hardware-tools
	$(IN_HOST) tests/hardware/confined.py tests/slurm

test-hardware: hardware-tools
	$(VENV)/pytest tests/hardware/firmware.py
	$(IN_HOST) -rP tests/hardware/nested.py tests/hardware/confined.py

SLURM_RELEASES = 24.11 26.05
SLURM_TREES = build/slurm
# Debian 13's QEMU gives a guest a longer queue than it is asked to.
QUEUE_TESTS = $(addprefix tests/launcher/test_guest_file_limits.py::test_, \
	an_append_too_long_to_keep_whole_fails_the_job_only_if_it_is_split \
	more_writes_at_once_than_the_bounce_buffers_hold_all_arrive)
SLURM_TESTS = tests/slurm tests/sealed/test_jobs.py tests/sealed/test_script_options.py tests/firmware/test_jobs.py \
	tests/receipts/test_writing.py \
	$(patsubst %,tests/admin/test_%.py,doctor sandbox trial) \
	$(patsubst %,tests/launcher/test_guest_%.py,jobs nodes records slurm) $(QUEUE_TESTS) \
	tests/launcher/slow_nodes.py

test-slurm: all
	failed=; for release in $(SLURM_RELEASES); do \
		tests/slurm/in-tree.sh $(SLURM_TREES) $$release --strict-skips $(PYTEST_OPTIONS) $(SLURM_TESTS) \
			|| failed="$$failed $$release"; \
	done; [ -z "$$failed" ] || { echo "failed on Slurm$$failed" >&2; exit 1; }

test-nodes: all
	$(VENV)/pytest --numprocesses=2 tests/launcher/slow_nodes.py tests/launcher/slow_link.py $(PYTEST_ARGS)

test-sealed: firmware all build/tasks
	$(VENV)/pytest --numprocesses=2 $(wildcard tests/sealed/slow*.py)

# Gramine is no Debian package, so it must be on PATH already.
test-enclaves: all
	$(VENV)/pytest --gramine --numprocesses=2 tests/enclave/gramine.py $(wildcard tests/enclave/test_*.py)

# The release that `make test-upgrade` starts from. It is built once, from the repository's history.
RELEASED := ff69313
RELEASED_TREE ?= build/release-$(RELEASED)

$(RELEASED_TREE)/built:
	mkdir -p $(@D)
	git archive --output=$(abspath $(@D))/source.tar $(RELEASED)
	tar --extract --touch --file=$(@D)/source.tar --directory=$(@D)
	$(MAKE) -C $(@D) all
	touch $@

.PHONY: test-upgrade
test-upgrade: all $(RELEASED_TREE)/built
	TEESCHED_RELEASED=$(abspath $(RELEASED_TREE)) $(VENV)/pytest tests/admin/upgrade.py
