/* What a cache directory holds for each source, and the removal of what idle sources have there.
 *
 * A survey holds the directory's lock, so that one process at a time reads and changes the accounts. An area
 * is changed only under its own lock, which a running mount holds. */
#pragma once

#include "cache/chunks/area.h"

typedef struct {
  char *name;
  gboolean is_running;
  StokerAreaAccount account; /* of an idle area, `reserved` is what it takes */
} StokerSurveyedArea;

typedef struct {
  char *path; /* of the cache directory */
  int top;
  GArray *areas; /* StokerSurveyedArea, the one used longest ago first */
} StokerSurvey;

/* Waits a second at most for the lock, and then fails with STOKER_ERROR_BUSY. */
StokerSurvey *stoker_survey_new (const char *path, GError **error);
void stoker_survey_free (StokerSurvey *survey);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerSurvey, stoker_survey_free)

static inline StokerSurveyedArea *
stoker_survey_area (const StokerSurvey *survey, guint index)
{
  return &g_array_index (survey->areas, StokerSurveyedArea, index);
}

/* Frees at least @bytes of idle areas if it can, from the one used longest ago, and leaves pinned data. */
void stoker_survey_reclaim (StokerSurvey *survey, guint64 bytes);
/* Removes an area with its pinned data. Returns 0, -EWOULDBLOCK if a mount has it, or another negative errno.
 */
int stoker_survey_remove (StokerSurvey *survey, StokerSurveyedArea *area);

/* Tells the running mounts that the accounts have changed, by a change in the time of the top folder. */
void stoker_survey_announce (const StokerSurvey *survey);

/* What the areas of the cache directory take together. This needs no lock. */
guint64 stoker_survey_total (const char *path);
