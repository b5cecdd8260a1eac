/* The site's TaskProlog. Before 23.11 a plugin can wrap a task only by taking it from Slurm before
 * that has run, so the plugin runs it. slurm.conf(5) gives the three kinds of line it may print. */
#include "contexts.h"

#include <ctype.h>
#include <fcntl.h>
#include <slurm/slurm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

extern slurm_conf_t slurm_conf __attribute__((weak));

/* Returns what follows the word and its spaces, or NULL if the line starts otherwise. */
static char *after(const char *word, char *line)
{
    const size_t length = strlen(word);

    if (strncmp(line, word, length) != 0 || line[length] != ' ')
        return NULL;
    return line + length + strspn(line + length, " \t");
}

static char *trimmed(char *text)
{
    for (size_t end = strlen(text); end > 0 && isspace((unsigned char)text[end - 1]); end--)
        text[end - 1] = '\0';
    return text;
}

static void obey(spank_t spank, char *line)
{
    char *text = after("print", line), *name = after("unset", line);
    char *value = after("export", line);

    if (text != NULL) {
        dprintf(STDOUT_FILENO, "%s\n", text);
    } else if (name != NULL) {
        spank_unsetenv(spank, trimmed(name));
    } else if (value != NULL) {
        name = strsep(&value, "=");
        if (value != NULL)
            spank_setenv(spank, trimmed(name), value, 1);
    }
}

int tee_task_prolog(spank_t spank)
{
    char *const argv[] = {&slurm_conf != NULL ? slurm_conf.task_prolog : NULL, NULL};
    char **environment = NULL, *line = NULL;
    size_t size = 0;
    int ends[2], status = 0;

    if (argv[0] == NULL || argv[0][0] == '\0')
        return 0;
    spank_setenv(spank, "SLURM_SCRIPT_CONTEXT", "prolog_task", 1);
    if (spank_get_item(spank, S_JOB_ENV, &environment) != ESPANK_SUCCESS ||
        pipe2(ends, O_CLOEXEC) < 0)
        return 1;
    const pid_t child = fork();
    if (child == 0) {
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
        dup2(ends[1], STDOUT_FILENO);
        dup2(ends[1], STDERR_FILENO);
        execve(argv[0], argv, environment);
        _exit(127);
    }
    close(ends[1]);
    FILE *output = fdopen(ends[0], "r");
    if (child < 0 || output == NULL)
        return 1;
    while (getline(&line, &size, output) >= 0) {
        line[strcspn(line, "\n")] = '\0';
        obey(spank, line);
    }
    free(line);
    fclose(output);
    return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}
