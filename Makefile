# The PGXS build.  Goals for working on dbcoord (demo, test, ...) are in
# tools/dev.mk; they install what they need, so they must not need pg_config.

VERSION_STRING = 1.0.0
PG_CONFIG ?= pg_config

include tools/dev.mk

ifeq ($(filter $(DEV_GOALS),$(MAKECMDGOALS)),)

EXTENSION = dbcoord
MODULE_big = dbcoord
DATA = $(wildcard sql/dbcoord--*.sql)
OBJS = $(patsubst %.c,%.o,$(filter-out src/run/%,$(sort $(wildcard src/*.c src/*/*.c))))

PG_CPPFLAGS = -Isrc
SHLIB_LINK = -Wl,--version-script=src/exports.map -lrt -lm

# A lock's cost is spread over many small functions in several files.  Where
# the toolchain can, inline them and call the server without the PLT.
TUNING = -flto=auto -fno-plt
PG_CFLAGS = $(shell echo 'int main(void) { return 0; }' | \
	$(CC) $(TUNING) -x c - -o /dev/null 2>/dev/null && echo $(TUNING))

# PGXS's PROGRAM cannot go with MODULE_big, since both would link OBJS.
SCRIPTS_built = dbcoord-run
RUN_OBJS = $(patsubst %.c,%.o,$(sort $(wildcard src/run/*.c)))
EXTRA_CLEAN = $(RUN_OBJS)

REGRESS = $(sort $(basename $(notdir $(wildcard expected/*.out))))
REGRESS_OPTS = --load-extension=dbcoord --encoding=UTF8 --no-locale
ISOLATION = $(sort $(basename $(notdir $(wildcard test/specs/*.spec))))
ISOLATION_OPTS = --load-extension=dbcoord --inputdir=test

# Nothing here gains from JIT inlining, and inlined code could not reach the
# symbols that exports.map hides.
override with_llvm = no

PGXS := $(shell $(PG_CONFIG) --pgxs)
ifeq ($(PGXS),)
$(error $(PG_CONFIG) was not found: install PostgreSQL's server headers, or set PG_CONFIG)
endif
include $(PGXS)

$(OBJS): $(wildcard src/*/*.h)

dbcoord-run: $(RUN_OBJS)
	$(CC) $(CFLAGS) $^ $(LDFLAGS) $(LDFLAGS_EX) $(libpq) -o $@

$(RUN_OBJS): override CPPFLAGS += -I$(includedir) -DVERSION_STRING='"$(VERSION_STRING)"'
$(RUN_OBJS): src/run/run.h Makefile

install: install-man
install-man:
	$(MKDIR_P) '$(DESTDIR)$(mandir)/man1'
	$(INSTALL_DATA) docs/dbcoord-run.1 '$(DESTDIR)$(mandir)/man1/'

uninstall: uninstall-man
uninstall-man:
	rm -f '$(DESTDIR)$(mandir)/man1/dbcoord-run.1'

.PHONY: install-man uninstall-man

endif
