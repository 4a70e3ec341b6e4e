/* The commands that steer a running share. Each is one line, and gets one line of JSON in return:
 *
 *   counters          the counters by name
 *   paths             bytes read from each file, by its percent-encoded path
 *   calls             the number of calls of each kind
 *   trace             the changes made, in order
 *   reset             clears those four
 *   only PATTERN      keeps hangs and errors to the paths that match
 *   cut data|all SEED cuts the power (see power.h)
 *   set NAME VALUE    changes a setting; VALUE is a whole number
 *
 * A command that is not understood gets {"error": ...}. */
#pragma once

/* Returns the answer, which the caller frees. */
char *share_control_run (const char *command);
