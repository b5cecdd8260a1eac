# What the benchmarks run, beside the product.

.PHONY: bench-tools build/tasks
bench: bench-tools
bench-tools: build/readers build/tasks build/virtiofsd/bin/virtiofsd

build/readers: bench/readers.c
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -O2 -Wall -Wextra -Wshadow -Werror -pthread -o $@ $<

build/tasks: rust
	cargo build --release --workspace --example tasks
	@$(call place,$(RELEASE)/examples/tasks,$@)

# The program of the crate that the file server uses as a library.
build/virtiofsd/bin/virtiofsd: Cargo.lock | setup
	cargo install --quiet --locked --root build/virtiofsd virtiofsd \
		--version "$$(cargo pkgid virtiofsd | sed 's/.*@//')"
	touch $@
