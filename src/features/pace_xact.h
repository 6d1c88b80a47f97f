/*
 * pace_xact.h
 *	  Whether this transaction can afford to step back and try again.
 */
#ifndef DBCOORD_PACE_XACT_H
#define DBCOORD_PACE_XACT_H

#include "nodes/nodes.h"

extern bool pace_transaction_blocks_others(void);
extern bool pace_may_use_subtransaction(const Node *statement);

#endif /* DBCOORD_PACE_XACT_H */
