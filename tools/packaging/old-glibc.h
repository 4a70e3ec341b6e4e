/* System calls that glibc 2.28 has no function for. The tarball's build puts this before every file. */
#pragma once

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <sys/syscall.h>

#define gettid() ((pid_t)syscall (SYS_gettid))
#define tgkill(process, thread, number) ((int)syscall (SYS_tgkill, process, thread, number))
#define getdents64(fd, buffer, size) ((ssize_t)syscall (SYS_getdents64, fd, buffer, size))
