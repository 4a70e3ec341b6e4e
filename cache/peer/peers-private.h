#pragma once

#include "cache/peer/carrier.h"

typedef struct {
  StokerMember member;

  /* Guarded by the peers' lock. */
  guint32 life;
  guint gaps; /* goes up whenever a message to or from it may have been lost */
  gint64 heard_at, pinged_at;
  gint64 doubted_at; /* its first ping since it was last heard, or 0 */
  gint64 shunned_until, shunned_for;
  atomic_bool is_shunned; /* it is asked for no range; may be read without the lock */
} StokerPeer;

/* One join, in a box. */
typedef struct {
  StokerPeers *peers;
  StokerJoin join;
  StokerCarrier carrier;
  guint32 life;
  gboolean has_only_ranges;
  StokerPeer nodes[];
} StokerMembers;

struct StokerPeers {
  /* These are set before the mount serves. */
  void (*watch) (void *data, StokerPeersEvent event);
  void *watch_data;
  StokerCallHandler handlers[STOKER_CALL_KINDS];
  void *handler_data[STOKER_CALL_KINDS];

  atomic_bool is_announced;  /* the watcher has dealt with the start of the join */
  atomic_bool has_members;   /* spares a lone node the lock */
  pthread_mutex_t lock;      /* guards the rest */
  StokerMembers *members;    /* or NULL */
  StokerMembers *former;     /* of a join that was lost, with no carrier */
  atomic_llong former_until; /* may be read without the lock */
  GHashTable *calls;         /* id -> StokerPeerCall */
  guint64 last_call;
};

/* members.c */

/* A reference, or NULL. */
StokerMembers *stoker_members_get (StokerPeers *peers);
void stoker_members_unref (StokerMembers *members);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerMembers, stoker_members_unref)

typedef enum {
  STOKER_AMONG_EQUALS,   /* all nodes, with equal chances */
  STOKER_AMONG_WEIGHTED, /* all nodes, by their weights */
  STOKER_AMONG_TRUSTED,  /* the same without those that are shunned */
} StokerAmong;

#define STOKER_NO_NODE G_MAXUINT

guint stoker_members_choose (const StokerMembers *members, guint64 key, StokerAmong among, guint but);
/* Passes over @node for a while, which grows if it fails again. */
void stoker_members_shun (StokerMembers *members, guint node);

/* calls.c */

typedef struct {
  StokerMembers *members;
  guint node;
  StokerCallKind kind;
  GBytes *question;
  guint64 id;

  /* Guarded by the peers' lock. */
  pthread_cond_t ended;
  gboolean is_sent, is_over;
  guint gaps; /* the node's, when it was sent */
  gint64 sent_at;
  int result;
  GBytes *answer;
} StokerPeerCall;

/* Borrows its arguments until the call is finished, which gives the answer if there is one. */
void stoker_peer_call_begin (StokerPeerCall *call, StokerMembers *members, guint node, StokerCallKind kind,
                             GBytes *question);
/* Sends it, and waits. Returns FALSE at @deadline, or with @minds_silence as soon as the node is silent. */
gboolean stoker_peer_call_await (StokerPeerCall *call, gint64 deadline, gboolean minds_silence);
int stoker_peer_call_finish (StokerPeerCall *call, GBytes **answer);
gboolean stoker_peer_is_silent (StokerMembers *members, guint node);
/* Pings @node, unless that has just been done. Never blocks. */
void stoker_peer_ping (StokerMembers *members, guint node);
