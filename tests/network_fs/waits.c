/* The network's latency, and the files that wait for the test. */
#include "fs.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { POLL_US = 10000 };

void round_trip(void)
{
    if (settings.latency_ms)
        usleep(settings.latency_ms * 1000);
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_slow(const char *name, const char *kind)
{
    if (starts_with(name, "slow-at-"))
        return starts_with(name + strlen("slow-at-"), kind);
    return starts_with(name, "slow") && (strcmp(kind, "open") == 0 || strcmp(kind, "read") == 0);
}

void wait_if_slow(fuse_req_t request, const struct node *node, const char *kind)
{
    char folder[PATH_MAX], sign[2 * PATH_MAX];
    path_of(node, folder);
    char *name = strrchr(folder, '/');
    if (!name || !is_slow(name + 1, kind))
        return;
    *name++ = '\0';
    snprintf(sign, sizeof sign, "%s/waiting.%s.%s", folder, kind, name);
    mknod(sign, S_IFREG | 0644, 0);
    snprintf(sign, sizeof sign, "%s/go.%s", folder, kind);
    while (access(sign, F_OK) != 0 && !fuse_req_interrupted(request))
        usleep(POLL_US);
}
