# The PGXS build.  Goals for working on dbcoord (demo, test, ...) are in
# tools/dev.mk; they install what they need, so they must not need pg_config.

VERSION_STRING = 1.2.0
PG_CONFIG ?= pg_config

include tools/dev.mk

ifeq ($(filter $(DEV_GOALS),$(MAKECMDGOALS)),)

EXTENSION = dbcoord
MODULE_big = dbcoord
DATA = $(wildcard sql/dbcoord--*.sql)
DATA_built = dbcoord--1.1--1.2.sql
OBJS = $(patsubst %.c,%.o,$(filter-out src/run/%,$(sort $(wildcard src/*.c src/*/*.c src/*/*/*.c))))

PG_CPPFLAGS = -Isrc

# $(call if_accepted,FLAGS) is FLAGS if the toolchain can link with them.
if_accepted = $(shell echo 'int Pg_magic_func, _PG_init; int main(void) { return 0; }' | \
	$(CC) -x c - $(1) -o /dev/null 2>/dev/null && echo $(1))

# macOS, for one, has neither version scripts nor librt.
HIDE_SYMBOLS = -Wl,--version-script=src/exports.map
SHLIB_LINK = $(call if_accepted,$(HIDE_SYMBOLS)) $(call if_accepted,-lrt) -lm

# A lock's cost is spread over many small functions in several files.  Where
# the toolchain can, inline them and call the server without the PLT.
TUNING = -flto=auto -fno-plt
PG_CFLAGS = $(call if_accepted,$(TUNING))

RUN_OBJS = $(patsubst %.c,%.o,$(sort $(wildcard src/run/*.c)))
EXTRA_CLEAN = dbcoord-run $(RUN_OBJS)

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

dbcoord--1.1--1.2.sql: $(sort $(wildcard sql/1.2/*.sql))
	cat $^ > $@

# Any role may load what is in $libdir/plugins.  This must be a link and not a
# copy: the server knows a library by its inode, and would load a copy as well.
PLUGIN = $(DESTDIR)$(pkglibdir)/plugins/$(shlib)

install: install-plugin
install-plugin:
	$(MKDIR_P) '$(DESTDIR)$(pkglibdir)/plugins'
	ln -sf '../$(shlib)' '$(PLUGIN)'

uninstall: uninstall-plugin
uninstall-plugin:
	rm -f '$(PLUGIN)'

# PGXS's PROGRAM cannot go with MODULE_big, since both would link OBJS.
dbcoord-run: $(RUN_OBJS)
	$(CC) $(CFLAGS) $^ $(LDFLAGS) $(LDFLAGS_EX) $(libpq) -o $@

$(RUN_OBJS): override CPPFLAGS += -I$(includedir) -DVERSION_STRING='"$(VERSION_STRING)"'
$(RUN_OBJS): src/run/run.h Makefile

install-run: dbcoord-run
	$(MKDIR_P) '$(DESTDIR)$(bindir)' '$(DESTDIR)$(mandir)/man1'
	$(INSTALL_SCRIPT) dbcoord-run '$(DESTDIR)$(bindir)/'
	$(INSTALL_DATA) docs/dbcoord-run.1 '$(DESTDIR)$(mandir)/man1/'

uninstall-run:
	rm -f '$(DESTDIR)$(bindir)/dbcoord-run' '$(DESTDIR)$(mandir)/man1/dbcoord-run.1'

without-run:
	@echo 'dbcoord-run is left out: it needs Linux to end all that a command has started.'

ifeq ($(PORTNAME),linux)
all: dbcoord-run
install: install-run
uninstall: uninstall-run
else
all: without-run
endif

.PHONY: install-plugin uninstall-plugin install-run uninstall-run without-run

endif
