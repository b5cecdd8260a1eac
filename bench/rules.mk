# What bench/files.py runs, beside the product.

.PHONY: bench-tools
bench: bench-tools
bench-tools: build/readers build/virtiofsd/bin/virtiofsd

build/readers: bench/readers.c
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -O2 -Wall -Wextra -Wshadow -Werror -pthread -o $@ $<

# The program of the crate that the file server uses as a library.
build/virtiofsd/bin/virtiofsd: Cargo.lock | setup
	cargo install --quiet --locked --root build/virtiofsd virtiofsd \
		--version "$$(cargo pkgid virtiofsd | sed 's/.*@//')"
	touch $@
