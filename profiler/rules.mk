# The Valgrind tool behind `teesched profile --probe`. Without Valgrind's headers and libraries it
# is left out, and profiles say that nothing was counted.

VALGRIND_HEADERS := $(shell pkg-config --variable=includedir valgrind 2>/dev/null)
VALGRIND_LIBS := $(shell pkg-config --variable=libdir valgrind 2>/dev/null)/valgrind
# The RHEL family has valgrind.pc without these.
VALGRIND_FILES := $(VALGRIND_HEADERS)/pub_tool_basics.h \
	$(VALGRIND_LIBS)/libcoregrind-amd64-linux.a $(VALGRIND_LIBS)/libvex-amd64-linux.a

ifeq ($(wildcard $(VALGRIND_FILES)),$(VALGRIND_FILES))
COUNTER := build/teesched-count-amd64-linux
COUNTER_SOURCES := $(wildcard profiler/counter/*.c)
COUNTER_CPPFLAGS := -isystem $(VALGRIND_HEADERS) \
	-DVGA_amd64=1 -DVGO_linux=1 -DVGP_amd64_linux=1 -DVGPV_amd64_linux_vanilla=1
LINT_COUNTER = clang-format --dry-run --Werror profiler/counter/*.[ch] && \
	clang-tidy --quiet $(COUNTER_SOURCES) -- $(COUNTER_CPPFLAGS)

all: $(COUNTER)

# A tool has no C library and a fixed address, so the usual hardening flags cannot apply.
$(COUNTER): $(COUNTER_SOURCES) $(wildcard profiler/counter/*.h) profiler/rules.mk
	@mkdir -p build
	$(CC) $(COUNTER_CPPFLAGS) -std=gnu11 -O2 -Wall -Wextra -Wshadow -Wno-unused-parameter -Werror \
		-fno-pie -no-pie -fno-builtin -fno-stack-protector -fno-strict-aliasing -static -nostdlib \
		-s -u _start -Wl,-Ttext-segment=$(shell pkg-config --variable=valt_load_address valgrind) \
		-Wl,--wrap=do_minimal_initial_iropt_BB \
		-o $@.new $(COUNTER_SOURCES) $(shell pkg-config --libs valgrind) \
		$(wildcard $(VALGRIND_LIBS)/libgcc-sup-amd64-linux.a)
	mv $@.new $@
endif
