/*
 * token.h
 *	  Drawing a fencing token.
 */
#ifndef DBCOORD_TOKEN_H
#define DBCOORD_TOKEN_H

extern int64 token_draw(Oid relid);

#endif /* DBCOORD_TOKEN_H */
