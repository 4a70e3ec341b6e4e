/* The kernel's opcodes, in words. */
#pragma once

/* As `stoker status` shows it; NULL for one that is not counted. */
const char *stoker_operation_name (unsigned opcode);
