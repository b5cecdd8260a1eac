# make install [PREFIX=/usr/local] [DESTDIR=], or one of install-client, -node, -controller and -cli.
# They copy what `make` built, so that `sudo make install` builds nothing as root.
# make client, deb-client and rpm-client need none of Slurm's headers.

PREFIX ?= /usr/local
LIB = $(DESTDIR)$(PREFIX)/lib/teesched
SHARE = $(DESTDIR)$(PREFIX)/share
# The installed CLI's interpreter. It needs the packages that pyproject.toml lists.
CLI_PYTHON ?= /usr/bin/python3
CLIENT_PROGRAMS = build/teesched $(addprefix build/teesched-,seal try verify image init sealed-init)
NODE_PROGRAMS = $(addprefix build/teesched-,launch profile suite) $(wildcard build/teesched-count-*-linux)
BROKER_UNIT = etc/teesched-broker.service
# Installs example files, with the paths in them under PREFIX.
examples = install -D -m 644 -t $(SHARE)/teesched $(1) && cd $(SHARE)/teesched && \
	sed -i -E 's,/usr/(lib|bin)/teesched,$(PREFIX)/\1/teesched,' $(notdir $(1))

.PHONY: manual client install install-client install-node install-controller install-python install-cli \
	uninstall deb rpm deb-client rpm-client test-packages
all: client

# Without apt, only GUEST_KERNEL can give the image a kernel.
client: manual $(if $(GUEST_KERNEL)$(shell command -v apt-get),guest)

manual: rust
	@$(VENV)/python packaging/manual.py build/share

build/spank_tee.so.exists build/job_submit_tee.so.exists:
	@test -e $(basename $@) || $(MAKE) all

build/share/bash.exists:
	@test -e $(basename $@) || $(MAKE) client

install: install-client install-node install-controller install-cli

install-client: build/share/bash.exists
	install -D -t $(LIB) $(CLIENT_PROGRAMS)
	test ! -e $(FIRMWARE) || install -m 644 -t $(LIB) $(FIRMWARE)
	install -d $(DESTDIR)$(PREFIX)/bin
	ln -sfr $(LIB)/teesched $(DESTDIR)$(PREFIX)/bin/teesched
	test ! -e build/guest/image.json || install -D -m 644 -t $(SHARE)/teesched/guest build/guest/*
	$(call examples,$(BROKER_UNIT))
	install -D -m 644 -t $(SHARE)/man/man1 build/share/man1/*
	install -D -m 644 build/share/bash $(SHARE)/bash-completion/completions/teesched
	install -D -m 644 build/share/zsh $(SHARE)/zsh/vendor-completions/_teesched
	install -D -m 644 -t $(SHARE)/doc/teesched/docs docs/*.*
	install -m 644 -t $(SHARE)/doc/teesched README.md CHANGELOG.md

install-node: build/spank_tee.so.exists
	install -D -t $(LIB) $(NODE_PROGRAMS)
	install -m 644 -t $(LIB) build/spank_tee.so
	$(call examples,$(filter-out $(BROKER_UNIT),$(wildcard etc/*)))
	install -D -m 644 -t $(SHARE)/man/man5 build/share/man5/*
	install -D -m 644 -t $(SHARE)/man/man8 build/share/man8/*

install-controller: build/job_submit_tee.so.exists
	install -D -m 644 -t $(LIB) build/job_submit_tee.so

install-cli: install-client install-python

install-python: build/share/bash.exists
	rm -rf $(LIB)/python
	for part in predictor cli; do (cd $$part && find -L teesched -type f -not -path '*/__pycache__/*' \
		-exec install -D -m 644 {} $(abspath $(LIB))/python/{} \;) || exit; done
	sed 's|@PYTHON@|$(CLI_PYTHON)|' packaging/teesched-python.in > $(LIB)/teesched-python
	chmod 755 $(LIB)/teesched-python

# Leaves the site file, models, measurements and logs.
uninstall:
	rm -rf $(LIB) $(SHARE)/teesched $(SHARE)/doc/teesched
	rm -f $(DESTDIR)$(PREFIX)/bin/teesched $(SHARE)/man/man[158]/teesched* $(SHARE)/man/man8/spank_tee.8 \
		$(SHARE)/bash-completion/completions/teesched $(SHARE)/zsh/vendor-completions/_teesched

deb: deb-client all
	packaging/deb.sh dist cluster

rpm: rpm-client all
	CLI_PYTHON=$(CLI_PYTHON) packaging/rpm.sh dist cluster

deb-client rpm-client: %-client: firmware client
	packaging/$*.sh dist client

test-packages: all
	$(VENV)/pytest tests/packages/install.py tests/packages/client.py tests/packages/guests.py
