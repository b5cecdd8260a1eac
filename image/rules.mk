# The guest image. GUEST_KERNEL is an apt package, a .deb or a directory; Debian's kernel by default.

.PHONY: guest firmware

FIRMWARE := build/teesched-firmware.fd

firmware: $(FIRMWARE)

$(FIRMWARE): $(wildcard image/firmware/*)
	@rm -f $@
	@scripts/setup.sh build firmware
	image/firmware/build.sh build/edk2 $@

# `rust` renews a program only when it changes, so the comparison must come after it.
# Only jobs that are sealed for real hardware need the firmware, so the demo does without.
guest: rust
	@$(if $(filter demo,$(MAKECMDGOALS)),,$(MAKE) --no-print-directory --silent firmware || \
		echo 'teesched: without the firmware, this build seals only jobs for emulated guests' >&2)
	@if [ -n "$(GUEST_KERNEL)" ] || [ ! -e build/guest/image.json ] || [ -n "$$(find build/teesched-*init \
		build/teesched-image $$(ls $(FIRMWARE) 2>/dev/null) -newer build/guest/image.json)" ]; then \
		build/teesched-image build -o build/guest --cache build/kernel \
			$(if $(GUEST_KERNEL),--kernel '$(GUEST_KERNEL)'); fi

# What the firmware's C includes, for clang-tidy and for the test of its memory map.
EDK2_HEADERS := build/edk2/headers
EDK2_INCLUDES := MdePkg/Include MdePkg/Include/X64 OvmfPkg/Include OvmfPkg/TdxDxe \
	CryptoPkg/Library/MbedTlsLib/mbedtls/include
FIRMWARE_C_FILES := $(wildcard image/firmware/*.c) tests/firmware/td_hob.c
LINT_FIRMWARE = clang-tidy --quiet --header-filter=image/firmware $(FIRMWARE_C_FILES) -- -fshort-wchar \
	-Iimage/firmware $(addprefix -isystem $(EDK2_HEADERS)/,$(EDK2_INCLUDES)) -DMBEDTLS_CONFIG_FILE='"mbedtls.h"'

$(EDK2_HEADERS): image/firmware/source.sh | setup
	rm -rf $@ $@.new
	image/firmware/source.sh build/edk2 $@.new $(filter-out %/X64,$(EDK2_INCLUDES))
	mv $@.new $@
