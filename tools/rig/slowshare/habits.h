/* How the habits of real shares distort the attributes that the backing directory has. */
#pragma once

#include "nodes.h"

/* Turns the attributes of @node into what the share shows of them. */
void share_show_attributes (ShareNode *node, struct stat *st);

/* The time that the backing directory must hold for the share to show @shown. */
struct timespec share_stored_time (struct timespec shown);
