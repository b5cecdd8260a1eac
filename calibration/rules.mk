# The calibration suite.

SUITE_SOURCES := $(wildcard calibration/*.c)
SUITE_FLAGS := -std=gnu11 -D_GNU_SOURCE -O2 -fopenmp -Wall -Wextra -Wshadow -Wconversion -Werror

all: build/teesched-suite

build/teesched-suite: $(SUITE_SOURCES) calibration/suite.h calibration/rules.mk
	@mkdir -p build
	$(CC) $(CPPFLAGS) $(CFLAGS) $(SUITE_FLAGS) $(LDFLAGS) -o $@.new $(SUITE_SOURCES) -lm
	mv $@.new $@
