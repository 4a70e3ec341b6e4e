/* Environment variables through which tests change what a program believes. A release build reads none. */
#pragma once

#include <glib.h>

#ifdef STOKER_TEST_HOOKS
#define STOKER_TEST_HOOK(variable) g_getenv (variable)
#else
#define STOKER_TEST_HOOK(variable) ((const char *)NULL)
#endif
