/*
 * shmem.h
 *	  The shared memory segment, which needs no preloading.
 */
#ifndef DBCOORD_SHMEM_H
#define DBCOORD_SHMEM_H

#include "storage/lwlock.h"

/* One module's share of the segment. */
typedef struct SharedPart
{
	Size (*size)(void);
	void (*initialize)(void *address); /* once per server, on zeroed memory */
	void (*attach)(void *address);	   /* once per backend; NULL at its exit */
} SharedPart;

extern void shmem_define(const SharedPart *const *all_parts, int count,
						 void (*at_first_use)(void), void (*at_exit)(void));
extern void shmem_attach(void);
extern void shmem_attach_if_possible(void);
extern void shmem_initialize_lock(LWLock *lock);
extern Size shmem_size(void);

#endif /* DBCOORD_SHMEM_H */
