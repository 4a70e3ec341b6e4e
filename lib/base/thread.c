#include "lib/base/thread.h"

#include <fcntl.h>

_Thread_local void (*stoker_before_new_thread) (void);

int
stoker_thread_try_start (pthread_t *thread, const pthread_attr_t *attributes, void *(*run) (void *),
                         void *data)
{
  if (stoker_before_new_thread)
    stoker_before_new_thread ();
  return pthread_create (thread, attributes, run, data);
}

pthread_t
stoker_thread_start (const char *name, void *(*run) (void *), void *data)
{
  pthread_t thread;
  int failure = stoker_thread_try_start (&thread, NULL, run, data);
  if (failure)
    g_error ("cannot start a thread: %s", g_strerror (failure));
  pthread_setname_np (thread, name);
  return thread;
}

gboolean
stoker_thread_read (pid_t thread, const char *name, char *text, gsize room)
{
  char path[64];
  g_snprintf (path, sizeof path, "/proc/%d/task/%d/%s", thread, thread, name);
  stoker_autofd int fd = open (path, O_RDONLY | O_CLOEXEC);
  gssize size = fd < 0 ? -1 : read (fd, text, room - 1);
  text[MAX (size, 0)] = '\0';
  return size > 0;
}

const char *
stoker_thread_field (const char *stat, int number)
{
  const char *space = strrchr (stat, ')'); /* the second is a name, which may hold anything */
  for (int passed = 2; space && passed < number; passed++)
    space = strchr (space + 1, ' ');
  return space ? space + 1 : NULL;
}
