# make fuzz       each target in tests/fuzz under libFuzzer and the sanitizers, for FUZZ_SECONDS. Also: make fuzz-NAME
# make test-fuzz  each on its seeds and on a fixed series of changes to them, with no clang. tests/fuzz/fuzz.h says more

FUZZ_SECONDS ?= 600
FUZZ_SHARED  := support mutate
FUZZERS      := $(filter-out $(FUZZ_SHARED) guided replay,$(basename $(notdir $(wildcard tests/fuzz/*.c))))
FUZZ_CC       = clang -std=c11 -D_GNU_SOURCE -I. -pthread -march=$(ARCH) $(if $(LIBEDIT),-DHAS_LIBEDIT) $(SANITIZE)

.PHONY: fuzz test-fuzz
.PRECIOUS: build/fuzz/%.o build/fuzz/%-fuzzer build/sanitized/tests/fuzz/%.o build/fuzz/%-replay

build/fuzz/seeds/made: tests/fuzz/seeds.py $(wildcard tests/fuzz/*.seeds) tests/checkpoints.py tests/write_gguf.py \
                       tests/write_quantized.py | venv
	rm -rf $(@D)
	PYTHONPATH=tests $(PYTHON) $< $(@D)
	@touch $@

# A target takes over the calls of NAME by defining __wrap_NAME. $(1) is the target.
wraps_of = $(shell sed -n 's/^[^ /].*__wrap_\([a-z_]*\).*/-Wl,--wrap=\1/p' tests/fuzz/support.c tests/fuzz/$(1).c)

# ---- Led by coverage ----

# To follow the harness would mislead, and to follow arithmetic would take most of the time.
FUZZ_COVERAGE := -fsanitize=fuzzer-no-link
UNFOLLOWED    := $(addprefix tests/fuzz/,guided $(FUZZ_SHARED)) run load/plain load/formats load/int4_rows lib/packed \
                 lib/checksum lib/sha256
$(UNFOLLOWED:%=build/fuzz/%.o): FUZZ_COVERAGE :=
$(patsubst %,build/fuzz/%.o,load/loader lib/grammar lib/pattern lib/numbering): \
    FUZZ_COVERAGE += -fno-sanitize-coverage=trace-cmp

build/fuzz/%.o: %.c
	@mkdir -p $(@D)
	$(FUZZ_CC) $(FUZZ_COVERAGE) -MMD -c -o $@ $<

# An archive, so that a target may include a source file to reach its static functions. The kernels parse
# nothing, and take clang many minutes to instrument.
build/fuzz/guided.a: $(patsubst %.c,build/fuzz/%.o,$(filter-out cpu.c,$(SOURCES))) build/release/cpu.o
	rm -f $@ && $(AR) rcs $@ $^

build/fuzz/%-fuzzer: $(addprefix build/fuzz/tests/fuzz/,%.o guided.o $(FUZZ_SHARED:=.o)) build/fuzz/guided.a
	$(FUZZ_CC) -fsanitize=fuzzer -o $@ $^ $(LIBS) $(call wraps_of,$*)

# What the product prints is dropped. An input that fails is saved in build/fuzz.
fuzz-%: build/fuzz/%-fuzzer build/fuzz/seeds/made
	@mkdir -p build/fuzz/corpus/$*
	FUZZ_WORDS=build/fuzz/seeds/$*.words $< -max_total_time=$(FUZZ_SECONDS) -timeout=25 -close_fd_mask=3 \
	    -artifact_prefix=build/fuzz/$*- $(addprefix -dict=,$(wildcard tests/fuzz/$*.dict)) \
	    build/fuzz/corpus/$* build/fuzz/seeds/$*

fuzz: $(FUZZERS:%=fuzz-%)

# ---- Led by a seed ----

# The same objects as build/sanitized/ponder.
build/fuzz/replayed.a: $(SOURCES:%.c=build/sanitized/%.o)
	@mkdir -p $(@D)
	rm -f $@ && $(AR) rcsT $@ $^

build/fuzz/%-replay: $(addprefix build/sanitized/tests/fuzz/,%.o replay.o $(FUZZ_SHARED:=.o)) build/fuzz/replayed.a
	$(CC) $(SANITIZE) $(LDFLAGS) -o $@ $^ $(LIBS) $(call wraps_of,$*)

# The changed inputs that each target gets: fewer where one takes long.
REPLAYS          := 1000
REPLAYS_config   := 300
REPLAYS_request  := 500
REPLAYS_schema   := 500
REPLAYS_hub      := 300
REPLAYS_template := 50

build/fuzz/%.verdict: build/fuzz/%-replay build/fuzz/seeds/made FORCE
	@if FUZZ_WORDS=build/fuzz/seeds/$*.words $< $* $(or $(REPLAYS_$*),$(REPLAYS)) > build/fuzz/$*.log 2>&1; then \
	    echo passed > $@; \
	else \
	    echo failed > $@; tail -n 60 build/fuzz/$*.log; echo "FAILED: the fuzz target $*, last on build/fuzz/$*-input"; \
	fi

test-fuzz: $(FUZZERS:%=build/fuzz/%.verdict)
	@awk '{ n[$$1]++ } END { print n["passed"] + 0 " passed, " n["failed"] + 0 " failed"; exit n["failed"] > 0 }' $^
