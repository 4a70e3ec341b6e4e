#include "cache/source/s3/client/process.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>

#include "cache/source/s3/client/profile.h"
#include "lib/base/base.h"

#define TIMEOUT_SECONDS 45
#define LONGEST_OUTPUT (64 * STOKER_KIB)

/* A program that left an agent behind with the mount's descriptors would keep the mount from ending. */
static void
close_inherited (posix_spawn_file_actions_t *actions)
{
  g_autoptr (GDir) open_files = g_dir_open ("/proc/self/fd", 0, NULL);
  for (const char *name; open_files && (name = g_dir_read_name (open_files));) {
    int fd = (int)g_ascii_strtoll (name, NULL, 10);
    if (fd > STDERR_FILENO && fcntl (fd, F_GETFD) == 0)
      posix_spawn_file_actions_addclose (actions, fd);
  }
}

/* GLib would fork, which is not safe while other threads read with O_DIRECT. Returns an errno. */
static int
spawn (char **words, int output, pid_t *pid)
{
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init (&actions);
  posix_spawn_file_actions_adddup2 (&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_addopen (&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen (&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  close_inherited (&actions);

  sigset_t none, all;
  sigemptyset (&none);
  sigfillset (&all);
  posix_spawnattr_t attributes;
  posix_spawnattr_init (&attributes);
  posix_spawnattr_setsigmask (&attributes, &none);
  posix_spawnattr_setsigdefault (&attributes, &all);
  posix_spawnattr_setflags (&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  /* Only a shell can change the directory on the way, before glibc 2.29. It reads none of the words. */
  g_autoptr (GPtrArray) line = g_ptr_array_new ();
  g_ptr_array_add (line, "sh");
  g_ptr_array_add (line, "-c");
  g_ptr_array_add (line, "cd \"${" STOKER_PROFILE_DIRECTORY ":-.}\"; exec \"$0\" \"$@\"");
  do
    g_ptr_array_add (line, *words);
  while (*words++);
  int failure = posix_spawn (pid, "/bin/sh", &actions, &attributes, (char **)line->pdata, environ);
  posix_spawnattr_destroy (&attributes);
  posix_spawn_file_actions_destroy (&actions);
  return failure;
}

/* Waits for the process and not for the pipe's end, which an agent of its own may hold for ever. Returns
 * FALSE if it had to be killed. */
static gboolean
collect (pid_t pid, int input, GString *output, int *status)
{
  gint64 deadline = stoker_now () + TIMEOUT_SECONDS * STOKER_SECOND;
  struct pollfd readable = { input, POLLIN, 0 };
  while (stoker_now () < deadline && output->len <= LONGEST_OUTPUT) {
    gboolean has_ended = waitpid (pid, status, WNOHANG) != 0;
    char bytes[4096];
    ssize_t got = 0;
    while (output->len <= LONGEST_OUTPUT && (got = read (input, bytes, sizeof bytes)) > 0)
      g_string_append_len (output, bytes, got);
    if (has_ended)
      return TRUE;
    poll (&readable, got != 0, got ? 50 : 1);
  }
  kill (pid, SIGKILL);
  waitpid (pid, status, 0);
  return FALSE;
}

GString *
stoker_run_credential_process (const char *command, const char *subject, GError **error)
{
  g_auto (GStrv) words = NULL;
  if (!g_shell_parse_argv (command, NULL, &words, NULL)) {
    stoker_fail (error, STOKER_ERROR_USAGE, subject, "the command has an unclosed quote");
    return NULL;
  }
  if (g_str_has_prefix (*words, "~/")) {
    g_autofree char *typed = *words;
    *words = g_build_filename (g_get_home_dir (), typed + 2, NULL);
  }
  /* A first word such as NAME=VALUE is no program, and its value is not for a log. */
  g_autofree char *program = g_strndup (*words, strcspn (*words, "= "));

  int ends[2] = { -1, -1 };
  pid_t pid = 0;
  int failure = pipe2 (ends, O_CLOEXEC) != 0 ? errno : spawn (words, ends[1], &pid);
  stoker_autofd int input = ends[0];
  stoker_close (&ends[1]);
  if (failure) {
    stoker_fail (error, STOKER_ERROR_FAILED, subject, "cannot run %s: %s", program, g_strerror (failure));
    return NULL;
  }

  fcntl (input, F_SETFL, O_NONBLOCK);
  g_autoptr (GString) output = g_string_new (NULL);
  int status = 0;
  gboolean has_ended = collect (pid, input, output, &status);
  if (output->len > LONGEST_OUTPUT)
    stoker_fail (error, STOKER_ERROR_FAILED, subject, "%s prints too much", program);
  else if (!has_ended)
    stoker_fail (error, STOKER_ERROR_FAILED, subject, "%s did not end in %d s", program, TIMEOUT_SECONDS);
  else if (WEXITSTATUS (status) == 126 || WEXITSTATUS (status) == 127)
    stoker_fail (error, STOKER_ERROR_FAILED, subject, "cannot run %s: it is missing, or not executable",
                 program);
  else if (status)
    stoker_fail (error, STOKER_ERROR_FAILED, subject, "%s ended with status %d; run it yourself to see why",
                 program, WIFEXITED (status) ? WEXITSTATUS (status) : 128 + WTERMSIG (status));
  else
    return g_steal_pointer (&output);
  return NULL;
}
