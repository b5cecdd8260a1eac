# The guest image. GUEST_KERNEL is an apt package, a .deb or a directory; Debian's kernel by default.

.PHONY: guest

# `rust` renews a program only when it changes, so the comparison must come after it.
guest: rust
	@if [ -n "$(GUEST_KERNEL)" ] || [ ! -e build/guest/image.json ] || \
		[ -n "$$(find build/teesched-*init build/teesched-image -newer build/guest/image.json)" ]; then \
		build/teesched-image build -o build/guest --cache build/kernel \
			$(if $(GUEST_KERNEL),--kernel '$(GUEST_KERNEL)'); fi
