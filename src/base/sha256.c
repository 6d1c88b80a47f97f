/*
 * sha256.c
 *	  The start of a SHA-256 digest (FIPS 180-4).
 *
 * Every lock hashes its name, which nearly always fits in one block.  For one
 * block, pg_cryptohash spends more on setting up OpenSSL than on hashing.
 *
 * In portable C, that block is most of what a lock costs beyond a stock one.
 * So we use x86's SHA instructions where the processor has them.
 */
#include "postgres.h"

#if defined(__x86_64__) && defined(HAVE__GET_CPUID) && !defined(PORTABLE_SHA256)
#define USE_X86_SHA
#include <cpuid.h>
#include <immintrin.h>
#endif

#include "port/pg_bswap.h"

#include "base/sha256.h"

/* Adds one block of a message to the state. */
typedef void (*Compressor)(uint32 state[8], const uint8 *block);

static const uint32 initial_state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372,
										0xa54ff53a, 0x510e527f, 0x9b05688c,
										0x1f83d9ab, 0x5be0cd19};

static const uint32 round_constants[64] = {
	0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1,
	0x923f82a4, 0xab1c5ed5, 0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3,
	0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174, 0xe49b69c1, 0xefbe4786,
	0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
	0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147,
	0x06ca6351, 0x14292967, 0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13,
	0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85, 0xa2bfe8a1, 0xa81a664b,
	0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
	0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a,
	0x5b9cca4f, 0x682e6ff3, 0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208,
	0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

#define ROTATE(x, n) ((x) >> (n) | (x) << (32 - (n)))

/* Nested rotations need fewer copies of x than the standard's three. */
#define BIG_SIGMA0(x) ROTATE(ROTATE(ROTATE(x, 9) ^ (x), 11) ^ (x), 2)
#define BIG_SIGMA1(x) ROTATE(ROTATE(ROTATE(x, 14) ^ (x), 5) ^ (x), 6)
#define SMALL_SIGMA0(x) (ROTATE(ROTATE(x, 11) ^ (x), 7) ^ (x) >> 3)
#define SMALL_SIGMA1(x) (ROTATE(ROTATE(x, 2) ^ (x), 17) ^ (x) >> 10)

static void
compress_portable(uint32 state[8], const uint8 *block)
{
	uint32 w[16];
	uint32 a = state[0], b = state[1], c = state[2], d = state[3];
	uint32 e = state[4], f = state[5], g = state[6], h = state[7];

	memcpy(w, block, SHA256_BLOCK);

	/* Unrolled, the shuffle of the variables at the end costs nothing. */
#pragma GCC unroll 64
	for (int i = 0; i < 64; i++)
	{
		uint32 t1, t2;

		if (i < 16)
			w[i] = pg_ntoh32(w[i]);
		else
			w[i % 16] += SMALL_SIGMA0(w[(i - 15) % 16]) + w[(i - 7) % 16] +
						 SMALL_SIGMA1(w[(i - 2) % 16]);

		t1 = h + BIG_SIGMA1(e) + (((f ^ g) & e) ^ g) + round_constants[i] +
			 w[i % 16];
		t2 = BIG_SIGMA0(a) + (((a ^ b) & (b ^ c)) ^ b);
		h = g;
		g = f;
		f = e;
		e = d + t1;
		d = c;
		c = b;
		b = a;
		a = t1 + t2;
	}

	state[0] += a;
	state[1] += b;
	state[2] += c;
	state[3] += d;
	state[4] += e;
	state[5] += f;
	state[6] += g;
	state[7] += h;
}

#ifdef USE_X86_SHA

#define SWAP_PAIRS _MM_SHUFFLE(2, 3, 0, 1)

/* The instructions keep the state in two vectors, named for its words. */
__attribute__((target("sha,ssse3"))) static void
compress_x86(uint32 state[8], const uint8 *block)
{
	const __m128i big_endian =
		_mm_setr_epi8(3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12);
	__m128i *halves = (__m128i *) state;
	__m128i dcba = _mm_loadu_si128(&halves[0]);
	__m128i hgfe = _mm_loadu_si128(&halves[1]);
	__m128i abef =
		_mm_shuffle_epi32(_mm_unpacklo_epi64(hgfe, dcba), SWAP_PAIRS);
	__m128i cdgh =
		_mm_shuffle_epi32(_mm_unpackhi_epi64(hgfe, dcba), SWAP_PAIRS);
	__m128i w[4];

	/* Four rounds at a time. */
#pragma GCC unroll 16
	for (int i = 0; i < 16; i++)
	{
		__m128i sum;

		if (i < 4)
			w[i] =
				_mm_shuffle_epi8(_mm_loadu_si128((const __m128i *) block + i),
								 big_endian);
		else
		{
			sum = _mm_add_epi32(_mm_sha256msg1_epu32(w[i % 4], w[(i - 3) % 4]),
								_mm_alignr_epi8(w[(i - 1) % 4], w[(i - 2) % 4],
												4));
			w[i % 4] = _mm_sha256msg2_epu32(sum, w[(i - 1) % 4]);
		}

		sum =
			_mm_add_epi32(w[i % 4], _mm_loadu_si128(
										(const __m128i *) round_constants + i));
		cdgh = _mm_sha256rnds2_epu32(cdgh, abef, sum);
		abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(sum, 8));
	}

	abef = _mm_shuffle_epi32(abef, SWAP_PAIRS);
	cdgh = _mm_shuffle_epi32(cdgh, SWAP_PAIRS);
	_mm_storeu_si128(&halves[0],
					 _mm_add_epi32(dcba, _mm_unpackhi_epi64(abef, cdgh)));
	_mm_storeu_si128(&halves[1],
					 _mm_add_epi32(hgfe, _mm_unpacklo_epi64(abef, cdgh)));
}

static Compressor
fastest_compressor(void)
{
	unsigned int eax, ebx, ecx, edx;

	if (__get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_SSSE3) &&
		__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_SHA))
		return compress_x86;
	return compress_portable;
}

#else
#define fastest_compressor() compress_portable
#endif

/*
 * Keys must not depend on the machine.  The comparison also puts the portable
 * code under test on machines that have no other use for it.
 */
static pg_noinline Compressor
choose_compressor(void)
{
	const uint8 *block = (const uint8 *) round_constants;
	Compressor fastest = fastest_compressor();
	uint32 expected[8], actual[8];

	memcpy(expected, block + SHA256_BLOCK, sizeof(expected));
	memcpy(actual, expected, sizeof(actual));
	compress_portable(expected, block);
	fastest(actual, block);
	if (memcmp(expected, actual, sizeof(actual)) != 0)
		elog(ERROR, "the processor's SHA-256 differs from the portable one");
	return fastest;
}

/*
 * The digest's first 8 bytes, read as big-endian.  The message is padded in
 * place, so its buffer must have SHA256_PADDED(length) bytes.
 */
uint64
sha256_prefix(uint8 *message, Size length)
{
	static Compressor compress;
	uint32 state[8];
	Size padded = SHA256_PADDED(length);
	uint64 bits = pg_hton64((uint64) length * BITS_PER_BYTE);

	if (unlikely(compress == NULL))
		compress = choose_compressor();

	memset(message + length, 0, padded - length);
	message[length] = 0x80;
	memcpy(message + padded - sizeof(bits), &bits, sizeof(bits));

	memcpy(state, initial_state, sizeof(state));
	for (Size offset = 0; offset < padded; offset += SHA256_BLOCK)
		compress(state, message + offset);

	return (uint64) state[0] << 32 | state[1];
}
