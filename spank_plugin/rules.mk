# The two Slurm plugins. SLURM_CPPFLAGS=-I... builds them for another Slurm's headers, and
# PLUGIN_DIR=... with SANITIZE=-fsanitize=... builds an instrumented pair elsewhere.

PLUGIN_DIR ?= build
PLUGIN_CPPFLAGS = -D_GNU_SOURCE -Ibuild $(SLURM_CPPFLAGS)
PLUGIN_CFLAGS = -std=gnu11 -O2 -g -fPIC -Wall -Wextra -Wshadow -Wformat=2 -Werror \
	-D_FORTIFY_SOURCE=2 -fstack-protector-strong $(SANITIZE)
# nodelete: the audit thread outlives slurmctld's unloading of plugins on a reconfigure.
PLUGIN_LDFLAGS = -shared -static-libgcc -Wl,--version-script=spank_plugin/exports.map \
	-Wl,--gc-sections,--as-needed,-z,relro,-z,nodelete,-z,noexecstack
PLUGIN_COMMON = spank_plugin/daemon.c build/libteesched_plugin.a spank_plugin/exports.map \
	$(wildcard spank_plugin/*.h build/teesched.h /usr/include/slurm/slurm_version.h)

.PHONY: plugins
all: plugins
plugins: $(PLUGIN_DIR)/spank_tee.so $(PLUGIN_DIR)/job_submit_tee.so

build/libteesched_plugin.a: rust ;

$(PLUGIN_DIR)/spank_tee.so: $(addprefix spank_plugin/,spank.c options.c client.c step.c task_prolog.c)
$(PLUGIN_DIR)/job_submit_tee.so: spank_plugin/controller.c
$(PLUGIN_DIR)/spank_tee.so $(PLUGIN_DIR)/job_submit_tee.so: $(PLUGIN_COMMON)
	$(CC) $(PLUGIN_CPPFLAGS) $(PLUGIN_CFLAGS) $(PLUGIN_LDFLAGS) -o $@.new \
		$(filter %.c,$^) $(filter %.a,$^) -lmunge -lm -ldl -lpthread
	@mv $@.new $@
