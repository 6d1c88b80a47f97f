/*
 * sha256.h
 *	  The start of a SHA-256 digest.
 */
#ifndef DBCOORD_SHA256_H
#define DBCOORD_SHA256_H

#define SHA256_BLOCK 64

/* The room that a message needs once it is padded. */
#define SHA256_PADDED(length) TYPEALIGN(SHA256_BLOCK, (length) + 9)

extern uint64 sha256_prefix(uint8 *message, Size length);

#endif /* DBCOORD_SHA256_H */
