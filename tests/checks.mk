# The tests, the linters and the benchmarks of serving. The Makefile includes this.

PYTHON   := .venv/bin/python
# A sanitizer's report needs only lines, which -g1 gives. To track variables too takes half as long again.
SANITIZE := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
# Each core takes whole files, so that a file's tests share its fixtures and keep their order.
PYTEST_ON_ALL_CORES = $(PYTHON) -m pytest --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile --max-worker-restart 0
THINKING_MODEL := HuggingFaceTB/SmolLM3-3B

# A test may include the file that it tests, to reach its static functions.
INCLUDED := $(shell sed -n 's/^\#include "\(.*\.c\)"/\1/p' test_all.c tests/test_*.c)
TESTED  := test_all.c $(wildcard tests/test_*.c) tests/runner.c \
           $(filter-out $(INCLUDED),$(SOURCES))
ALL_C   := $(wildcard *.[ch] *.cu $(addsuffix /*.[ch],lib load api examples tests tests/*) tests/*/*.cc)

.PHONY: test test-c test-sdk test-all test-rest test-real test-slow test-threads test-memory mutants coverage \
        lint lint-sources lint-c lint-layout lint-python bench-thinking bench-stream bench-serving bench-growth \
        bench-shortcuts bench-replay bench-speculation format venv

$(eval $(call variant,sanitized,$$(SANITIZE)))
$(eval $(call variant,threads,-O1 -g1 -fsanitize=thread))
$(eval $(call variant,coverage,$$(COVERAGE)))

# ---- Tests ----

test:
	@scripts/setup.sh test
	@$(MAKE) -s -j$(JOBS) ponder build/test_all
	@$(MAKE) -s -k test-c test-sdk

build/test_all: $(TESTED:%.c=build/sanitized/%.o)
	$(CC) $(SANITIZE) $(LDFLAGS) -o $@ $^ $(LIBS)

build/fixtures/made: tests/checkpoints.py $(wildcard tests/data/*)
	$(PYTHON) tests/checkpoints.py $(@D)
	@touch $@

test-c: build/test_all build/fixtures/made
	build/test_all

test-sdk: ponder
	$(PYTEST_ON_ALL_CORES) -m "not heavy and not real"

test-all: test
	@$(MAKE) test-rest

test-rest:
	@scripts/setup.sh heavy
	@$(MAKE) -s -k -j$(JOBS) -O test-threads test-cuda test-ptx test-memory test-shortage test-kernels test-fuzz
	@$(MAKE) -s test-slow

# The server's tests again, on builds that end it at a data race, a bad access or a leak.
SERVER_TESTS := $(PYTHON) -m pytest -p no:cacheprovider -m "not heavy and not real" \
                $(addprefix tests/test_,server.py api.py responses.py anthropic.py)

# These servers compute on one thread, so the kernels have no race to show. Those of ./ponder serve as they are.
build/ponder-threads: $(patsubst %.c,build/threads/%.o,main.c $(filter-out cpu.c load/simd_sets.c,$(SOURCES))) \
                      $(filter build/release/cpu% %/simd_sets.o,$(OBJECTS))
	$(CC) -fsanitize=thread $(LDFLAGS) -o $@ $^ $(LIBS)

# Older ThreadSanitizers cannot start under the address randomisation of newer kernels.
test-threads: build/ponder-threads
	PONDER=$(abspath $<) $(if $(shell setarch -R true 2> /dev/null && echo y),setarch -R) $(SERVER_TESTS)

test-memory: build/sanitized/ponder
	PONDER=$(abspath $<) $(SERVER_TESTS)

test-slow: ponder
	$(PYTEST_ON_ALL_CORES) -m heavy

test-real:
	@scripts/setup.sh test
	@$(MAKE) -s -j$(JOBS) ponder
	$(PYTHON) -m pytest -m real

mutants:
	JOBS=$(JOBS) $(PYTHON) tests/mutants.py

COVERAGE := -O0 --coverage -fprofile-update=atomic
build/coverage/cpu.o: COVERAGE := -O2 --coverage
build/coverage/test_all: $(TESTED:%.c=build/coverage/%.o)
	$(CC) $(COVERAGE) $(LDFLAGS) -o $@ $^ $(LIBS)

coverage: build/coverage/ponder build/coverage/test_all build/fixtures/made
	find build/coverage -name '*.gcda' -delete
	build/coverage/test_all
	PONDER=$(abspath $<) $(PYTHON) -m pytest -m "not heavy and not real" -k "not failed_write"  # which fails gcov's too
	$(PYTHON) tests/report_coverage.py build/coverage

# ---- Benchmarks of serving. `make bench`, against llama.cpp, is in tests/kernels.mk ----

# Of two functions with one name, the first is taken.
build/ponder-scripted: build/release/tests/scripted_model.o $(OBJECTS) build/release/main.o
	$(CC) $(LDFLAGS) -Wl,--allow-multiple-definition -o $@ $^ $(LIBS)

bench-stream: ponder build/ponder-scripted
	$(PYTHON) tests/bench_stream.py "$$(./ponder pull '$(or $(MODEL),$(FALLBACK_MODEL))')"

bench-thinking: ponder
	$(PYTHON) tests/bench_thinking.py "$$(./ponder pull '$(or $(MODEL),$(THINKING_MODEL))')" \
	    --plot build/thinking.svg $(FLAGS)

build/bench-replay: $(addprefix build/release/,tests/bench_replay.o lib/lookup.o lib/widths.o lib/tables.o lib/base.o \
                                               lib/account.o)
	$(CC) $(LDFLAGS) -o $@ $^ $(LIBS)

bench-replay: build/bench-replay
	$< tests/data/thoughts.txt

bench-speculation: ponder
	$(PYTHON) tests/bench_speculation.py time '$(or $(MODEL),$(THINKING_MODEL))' $(FLAGS)

build/bench-shortcuts: $(OBJECTS) build/release/tests/bench_shortcuts.o
	$(CC) $(LDFLAGS) -o $@ $^ $(LIBS)

# The model thinks about each question, and then reads its own thoughts.
QUESTIONS := 'How many whole numbers below 1000 are divisible by 7 or 11, but not by both?' \
             'Why do the seasons differ between the hemispheres? Answer for a curious child.'
bench-shortcuts: ponder build/bench-shortcuts
	@folder=$$(./ponder pull '$(or $(MODEL),$(THINKING_MODEL))') && files= && n=0 && \
	for question in $(QUESTIONS); do \
	    n=$$((n + 1)) && files="$$files build/prompt-$$n.txt build/reply-$$n.txt" && \
	    printf '{"messages": [{"role": "user", "content": "%s"}]}' "$$question" | \
	        ./ponder template "$$folder" > build/prompt-$$n.txt && \
	    ./ponder run "$$folder" --raw -q int8 --device cpu --seed 1 --max-tokens 500 \
	        < build/prompt-$$n.txt > build/reply-$$n.txt || exit 1; \
	done && build/bench-shortcuts "$$folder" $$files

bench-serving: ponder
	$(PYTHON) tests/bench_serving.py $(or $(MODEL),$(FALLBACK_MODEL)) $(PARTS)

bench-growth: ponder build/fixtures/made
	$(PYTHON) tests/bench_growth.py $(TEMPLATE)

# ---- Upkeep ----

lint:
	@scripts/setup.sh lint
	@$(MAKE) -s -k -j$(JOBS) -O lint-sources lint-layout lint-python

# The slow part. It builds nothing that the tests do, and so may run beside them.
lint-sources: lint-cuda lint-ptx lint-c lint-macos

# The analyzer gives up on a function after so many steps. Its usual three times as many reach no more of the code.
TIDY := clang-tidy --quiet $(addprefix --extra-arg=,-Xclang -analyzer-config -Xclang max-nodes=75000)

build/lint/%.o: %.c .clang-tidy
	@mkdir -p $(@D)
	$(COMPILE) -O2 -Werror -MMD -c -o $@ $<
	$(TIDY) $< -- -std=c11 -D_GNU_SOURCE -I. -march=$(ARCH) -Wcomma 2> /dev/null

lint-c: $(patsubst %.c,build/lint/%.o,$(filter %.c,$(ALL_C)))
	clang-format --dry-run --Werror $(ALL_C)

lint-layout: $(patsubst %.c,build/lint/%.o,$(SOURCES) main.c) build/libponder.a
	$(PYTHON) tests/check_layout.py build/lint build/libponder.a

lint-python:
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy $(filter-out tests/test_%.py,$(wildcard tests/*.py tests/*/*.py examples/*.py))

format:
	clang-format -i $(ALL_C) $(wildcard tests/cuda/*.cu)
	$(PYTHON) -m ruff format .

# What runs Python installs it first, so that each target works on a fresh clone.
build/fixtures/made test-sdk test-threads test-memory test-slow mutants coverage lint-layout lint-python format \
    bench bench-thinking bench-stream bench-serving bench-growth bench-speculation: | venv
venv:
	@scripts/setup.sh test

