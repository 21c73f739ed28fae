# make run     install what is missing, build, fetch a model and serve it (MODEL=..., PORT=...)
# make test    install what is missing, build, and run the C tests and the SDK tests
# make         build ./ponder, and install nothing

ARCH     ?= native
CFLAGS   ?= -O3 -g
WARNINGS := -Wall -Wextra -Wshadow
# No fused multiply-add but those written out: a row's bits must not depend on the loop that computed it.
COMPILE   = $(CC) -std=c11 -D_GNU_SOURCE -I. -pthread -march=$(ARCH) -ffp-contract=off -fno-math-errno \
            $(WARNINGS) $(CPPFLAGS)
LIBS     := -pthread -lcjson -lpcre2-8 -lutf8proc -lm
SANITIZE := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all
PYTHON   := .venv/bin/python

SOURCES := $(filter-out main.c test_all.c,$(wildcard *.c lib/*.c api/*.c cli/*.c))
OBJECTS := $(SOURCES:%.c=build/release/%.o)
TESTS   := $(wildcard test_all.c tests/test_*.c) tests/runner.c
ALL_C   := $(wildcard *.c *.h *.cu lib/*.[ch] api/*.[ch] cli/*.[ch] tests/*.[ch] tests/*/*.[ch] tests/*/*.cc)

.PHONY: run test test-c test-sdk test-heavy test-all lint lint-c lint-python format clean
.DELETE_ON_ERROR:

# ---- The program ----

ponder: $(OBJECTS) build/release/main.o
	$(CC) $(LDFLAGS) -o $@ $^ $(LIBS)

build/release/%.o: %.c
	@mkdir -p $(@D)
	$(COMPILE) $(CFLAGS) -MMD -c -o $@ $<

build/release/api/page.o build/sanitized/api/page.o: api/page.html

# ---- Tests ----

build/sanitized/%.o: %.c
	@mkdir -p $(@D)
	$(COMPILE) $(SANITIZE) -MMD -c -o $@ $<

# The tests of stream.c and engine.c include those files, to reach their static functions.
TESTED := $(TESTS) $(filter-out stream.c engine.c,$(SOURCES))
build/test_all: $(TESTED:%.c=build/sanitized/%.o)
	$(CC) $(SANITIZE) $(LDFLAGS) -o $@ $^ $(LIBS)

build/fixtures/made: tests/checkpoints.py $(wildcard tests/data/*)
	$(PYTHON) tests/checkpoints.py $(@D)
	@touch $@

test-c: build/test_all build/fixtures/made
	build/test_all

test-sdk: ponder
	$(PYTHON) -m pytest -m "not heavy"

# The files included below each add their part to test-heavy and to lint.
test-heavy::

# ---- Upkeep ----

build/lint/%.o: %.c .clang-tidy
	@mkdir -p $(@D)
	$(COMPILE) -O2 -Werror -MMD -c -o $@ $<
	clang-tidy --quiet $< -- -std=c11 -D_GNU_SOURCE -I. -march=$(ARCH) 2> /dev/null

lint-c: $(patsubst %.c,build/lint/%.o,$(filter %.c,$(ALL_C)))
	clang-format --dry-run --Werror $(ALL_C)

lint-python:
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy $(filter-out tests/test_%.py,$(wildcard tests/*.py tests/*/*.py))

lint:: lint-c lint-python

format:
	clang-format -i $(ALL_C)

clean:
	rm -rf build ponder

include $(wildcard cuda.mk tests/*.mk)
-include $(wildcard build/*/*.d build/*/*/*.d build/*/*/*/*.d)
