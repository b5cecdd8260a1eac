# make install [PREFIX=/usr/local] [DESTDIR=], or one of install-node, -controller and -cli.
# They copy what `make` built, so that `sudo make install` builds nothing as root.

PREFIX ?= /usr/local
LIB = $(DESTDIR)$(PREFIX)/lib/teesched
SHARE = $(DESTDIR)$(PREFIX)/share
# The installed CLI's interpreter. It needs the packages that pyproject.toml lists.
CLI_PYTHON ?= /usr/bin/python3
NODE_PROGRAMS = $(addprefix build/teesched-,launch init sealed-init profile suite) $(wildcard build/teesched-count-*-linux)

.PHONY: manual install install-node install-controller install-cli uninstall deb rpm
all: manual

manual: rust
	@$(VENV)/python packaging/manual.py build/share

build/spank_tee.so.exists build/job_submit_tee.so.exists:
	@test -e $(basename $@) || $(MAKE) all

install: install-node install-controller install-cli

install-node: build/spank_tee.so.exists
	install -D -t $(LIB) $(NODE_PROGRAMS)
	install -m 644 -t $(LIB) build/spank_tee.so
	install -D -m 644 -t $(SHARE)/teesched etc/*
	sed -i 's|/usr/lib/teesched|$(PREFIX)/lib/teesched|; s|/usr/bin/teesched|$(PREFIX)/bin/teesched|' $(SHARE)/teesched/*
	install -D -m 644 -t $(SHARE)/man/man5 build/share/man5/*
	install -D -m 644 -t $(SHARE)/man/man8 build/share/man8/*

install-controller: build/job_submit_tee.so.exists
	install -D -m 644 -t $(LIB) build/job_submit_tee.so

install-cli: build/spank_tee.so.exists
	install -D -t $(LIB) build/teesched-verify build/teesched-seal
	rm -rf $(LIB)/python
	for part in predictor cli; do (cd $$part && find -L teesched -type f -not -path '*/__pycache__/*' \
		-exec install -D -m 644 {} $(abspath $(LIB))/python/{} \;) || exit; done
	install -d $(DESTDIR)$(PREFIX)/bin
	sed 's|@PYTHON@|$(CLI_PYTHON)|' packaging/teesched.in > $(DESTDIR)$(PREFIX)/bin/teesched
	chmod 755 $(DESTDIR)$(PREFIX)/bin/teesched
	install -D -m 644 -t $(SHARE)/man/man1 build/share/man1/*
	install -D -m 644 build/share/bash $(SHARE)/bash-completion/completions/teesched
	install -D -m 644 build/share/zsh $(SHARE)/zsh/vendor-completions/_teesched
	install -D -m 644 -t $(SHARE)/doc/teesched/docs docs/*.*
	install -m 644 -t $(SHARE)/doc/teesched README.md

# Leaves the site file, models, measurements and logs.
uninstall:
	rm -rf $(LIB) $(SHARE)/teesched $(SHARE)/doc/teesched
	rm -f $(DESTDIR)$(PREFIX)/bin/teesched $(SHARE)/man/man[158]/teesched* $(SHARE)/man/man8/spank_tee.8 \
		$(SHARE)/bash-completion/completions/teesched $(SHARE)/zsh/vendor-completions/_teesched

deb: all
	packaging/deb.sh dist

rpm: all
	CLI_PYTHON=$(CLI_PYTHON) packaging/rpm.sh dist
