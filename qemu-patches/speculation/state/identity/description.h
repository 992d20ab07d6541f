/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Facts about a VM, in order, as lines of "what<TAB>value".  A NUL may begin a
 * second part, which releases from before it neither send nor read.
 */
#ifndef SPECULATION_STATE_IDENTITY_DESCRIPTION_H
#define SPECULATION_STATE_IDENTITY_DESCRIPTION_H

typedef struct Description Description;

Description *description_new(void);
void description_free(Description *description);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Description, description_free)

/* Takes @what.  Twins, such as the two PICs, are numbered. */
char *description_next_key(const Description *description, char *what);

/* Takes @what and @value. */
void description_add(Description *description, char *what, char *value);

void description_begin_second_part(Description *description);
bool description_has_second_part(const Description *description);

/* NULL if it has no such line. */
const char *description_get(const Description *description, const char *key);

/* 0 if it has no such line, or that is no number. */
uint64_t description_get_number(const Description *description,
                                const char *key);

void description_encode(const Description *description, GByteArray *bytes);
Description *description_decode(const uint8_t *bytes, size_t length);

/*
 * Fails unless both have the same lines.  The error names the first differences
 * in the form "WHAT is A @there and B @here".
 */
bool description_match(const Description *theirs, const char *there,
                       const Description *ours, const char *here, Error **errp);

#endif
