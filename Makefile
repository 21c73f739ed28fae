# make run        install what is missing, build, fetch a model and serve it (MODEL=..., PORT=..., FLAGS=...)
# make test       install what is missing, build, and run the C tests and the SDK tests
# make test-all   those, and the heavy ones: emulated CUDA, every CUDA target, a browser, qemu, ThreadSanitizer
# make test-real  the real thinking model, end to end (downloads 6 GB)
# make            build ./ponder, and install nothing (ARCH=... for one kind of CPU alone)
# Also: install (PREFIX=...), dist, lint, format, coverage, mutants, fuzz, bench, test-agents, emulated, gpu-kit,
# gpu-check, clean

ARCH     ?= native
CFLAGS   ?= -O3 -g
PREFIX   ?= /usr/local
PORT     ?= 8000
JOBS     ?= $(shell getconf _NPROCESSORS_ONLN)
WARNINGS := -Wall -Wextra -Wshadow
# No fused multiply-add but those written out: a row's bits must not depend on the loop that computed it.
COMPILE   = $(CC) -std=c11 -D_GNU_SOURCE -I. -pthread -march=$(ARCH) -ffp-contract=off -fno-math-errno \
            -fvisibility=hidden $(WARNINGS) $(CPPFLAGS)
LIBS     := -pthread -lcjson -lpcre2-8 -lutf8proc -lm
VERSION  := $(shell sed -n 's/.*PONDER_VERSION "\(.*\)"/\1/p' ponder.h)

# `ponder chat` edits its lines with libedit, if that is here. `make LIBEDIT=` builds without it.
LIBEDIT  := $(shell $(CC) $(CPPFLAGS) -E -include editline/readline.h -x c /dev/null > /dev/null 2>&1 && echo -ledit)
LIBS     += $(LIBEDIT)
COMPILE  += $(if $(LIBEDIT),-DHAS_LIBEDIT)

DEFAULT_MODEL  := Qwen/Qwen3-0.6B-FP8
FALLBACK_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

SOURCES := $(filter-out main.c test_all.c,$(wildcard *.c load/*.c api/*.c lib/*.c))
OBJECTS := $(SOURCES:%.c=build/release/%.o)
.PHONY: run install dist clean FORCE
.DEFAULT_GOAL := ponder
.DELETE_ON_ERROR:
MAKEFLAGS += --no-print-directory

# ---- Instruction sets ----
# Unless ARCH is given, ./ponder runs on any CPU of its architecture. cpu.c is compiled once for each set, and all
# else for the oldest. load/simd_sets.c chooses a set at the start, and must ask the CPU for all that these allow.

MACHINE := $(firstword $(subst -, ,$(shell $(CC) -dumpmachine)))
OLDEST_x86_64  := x86-64
OLDEST_aarch64 := armv8-a
SETS_x86_64    := plain avx2 avx2-amd avx-vnni avx512 avx512-vnni avx512-bf16
SETS_aarch64   := neon neon-dot neon-i8mm

WITH_AVX2       := -march=x86-64 -mavx2 -mfma -mf16c -mbmi -mbmi2
WITH_AVX512     := $(WITH_AVX2) -mavx512f -mavx512bw -mavx512dq -mavx512vl
FOR_plain       := -march=x86-64 -DSIMD_QUICK_BUILD
FOR_avx2        := $(WITH_AVX2) -mtune=haswell
FOR_avx2-amd    := $(WITH_AVX2) -mtune=znver3 -DSIMD_FOR_AMD
FOR_avx-vnni    := $(WITH_AVX2) -mtune=alderlake -mavxvnni
FOR_avx512      := $(WITH_AVX512) -mtune=skylake-avx512
FOR_avx512-vnni := $(WITH_AVX512) -mtune=icelake-server -mavx512vnni
FOR_avx512-bf16 := $(FOR_avx512-vnni) -mavx512vbmi -mavx512bf16 -DSIMD_PAIRS
FOR_neon        := -march=armv8-a
FOR_neon-dot    := -march=armv8.2-a+dotprod
FOR_neon-i8mm   := -march=armv8.2-a+dotprod+i8mm
compile_for      = $(COMPILE) $(FOR_$(1)) -Dcpu_kernels=cpu_$(subst -,_,$(1))

# With -g1 a debugger knows lines but not variables, whose tracking would double the time.
$(SETS_$(MACHINE):%=build/release/cpu-%.o): build/release/cpu-%.o: cpu.c build/choice
	@mkdir -p $(@D)
	$(call compile_for,$*) $(CFLAGS) -g1 -MMD -c -o $@ $<

SETS := $(if $(filter file,$(origin ARCH)),$(SETS_$(MACHINE)))
ifneq ($(SETS),)
OBJECTS := $(SETS:%=build/release/cpu-%.o) $(filter-out %/cpu.o,$(OBJECTS))
build/release/%.o: private ARCH := $(OLDEST_$(MACHINE)) -DEVERY_SIMD_SET
endif

# ---- The program ----

ponder: $(OBJECTS) build/release/main.o
	$(CC) $(LDFLAGS) -o $@ $^ $(LIBS)

# Each way of building has a folder of its own: $(1) is its name and $(2) its flags.
define variant
build/$(1)/%.o: %.c build/choice
	@mkdir -p $$(@D)
	$$(COMPILE) $(2) -MMD -c -o $$@ $$<
build/$(1)/api/page.o: api/page.html
build/$(1)/ponder: $(SOURCES:%.c=build/$(1)/%.o) build/$(1)/main.o
	$$(CC) $(2) $$(LDFLAGS) -o $$@ $$^ $$(LIBS)
endef
$(eval $(call variant,release,$$(CFLAGS)))

# This file changes when the compiler or the CPU does, and so everything is built again.
build/choice: FORCE
	@mkdir -p $(@D)
	@{ echo $(SETS); $(COMPILE) -dM -E -x c /dev/null | sort; } > $@.new; cmp -s $@.new $@ || mv $@.new $@

# ---- CUDA, if there is a compiler for it ----
# make NVCC=              builds without it
# make CUDA_ARCH="80 90"  builds for these cards, not for the one that is here

NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))

# This file changes when the choice of compiler or cards does, and so ./ponder is built again.
build/release/main.o: build/cuda/choice
build/cuda/choice: FORCE
	@mkdir -p $(@D)
	@echo '$(NVCC) $(GENCODE)' | cmp -s - $@ || echo '$(NVCC) $(GENCODE)' > $@

ifneq ($(NVCC),)
CUDA_HOME  ?= $(abspath $(dir $(realpath $(shell command -v $(NVCC))))..)
CUDA_KNOWN := $(patsubst sm_%,%,$(shell $(NVCC) --list-gpu-code 2> /dev/null))
CUDA_CARDS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2> /dev/null | tr -d .)
CUDA_ARCH  ?= $(or $(sort $(filter-out 5% 6% 7%,$(filter $(CUDA_KNOWN),$(CUDA_CARDS)))),90)
CUDA_FLAGS  = -std=c++17 -O3 -I. $(NVCCFLAGS)
CUDA_LIBS  := -L$(CUDA_HOME)/lib64 -L$(CUDA_HOME)/lib -lcudart_static -lstdc++ -ldl -lrt
CUDA_SOURCE := cuda.cu core.h ponder.h $(wildcard lib/*.h)
# Any other card from sm_80 on gets the PTX, which its driver compiles at the first start.
code_for    = $(foreach N,$(1),-gencode arch=compute_$N,code=sm_$N) -gencode arch=compute_80,code=compute_80
GENCODE    := $(call code_for,$(CUDA_ARCH))
NVCC_FAILED = { echo "make: $(NVCC) failed. It must be of CUDA 12.0 or later, and accept this machine's g++" \
                     "(NVCCFLAGS='-ccbin g++-12' names another). \`make NVCC=\` builds for the CPU alone." >&2; exit 1; }

ponder: build/cuda/cuda.o
ponder: LIBS += $(CUDA_LIBS)

build/cuda/cuda.o: $(CUDA_SOURCE) build/cuda/choice
	$(NVCC) $(CUDA_FLAGS) $(GENCODE) -c -o $@ $< || $(NVCC_FAILED)
endif

# ---- The library ----

# The linker gathers what the public calls need into one object. In that, all other names are made local.
PUBLIC_CALLS := $(shell grep '^PUBLIC' ponder.h | grep -o '\(engine\|job\|tokenizer\|session\)_[a-z]*')
build/libponder.a: $(OBJECTS)
	rm -f $@ build/parts.a
	$(AR) rcs build/parts.a $^
	$(LD) -r $(addprefix -u ,$(PUBLIC_CALLS)) -o build/libponder.o build/parts.a
	objcopy --localize-hidden build/libponder.o
	$(AR) rcs $@ build/libponder.o

# ---- Running and installing ----

run:
	@scripts/setup.sh build
	@$(MAKE) -s -j$(JOBS) ponder
	@model='$(or $(MODEL),$(DEFAULT_MODEL))'; \
	if [ -z '$(MODEL)' ] && ! ./ponder run "$$model" Hello --max-tokens 1 --device cpu > /dev/null; then \
	    echo "make run: $$model cannot be used, for the reason above. Taking $(FALLBACK_MODEL)" >&2; \
	    model=$(FALLBACK_MODEL); \
	fi; \
	exec ./ponder serve "$$model" --port $(PORT) $(FLAGS)

install: ponder build/libponder.a
	install -d $(foreach folder,bin lib include/ponder/lib,'$(DESTDIR)$(PREFIX)/$(folder)')
	install ponder '$(DESTDIR)$(PREFIX)/bin'
	install -m 644 build/libponder.a '$(DESTDIR)$(PREFIX)/lib'
	install -m 644 ponder.h '$(DESTDIR)$(PREFIX)/include/ponder'
	install -m 644 lib/types.h '$(DESTDIR)$(PREFIX)/include/ponder/lib'

dist:
	rm -rf build/ponder-$(VERSION) && mkdir -p build/ponder-$(VERSION)
	tar -c --exclude=__pycache__ $(wildcard *.[ch] *.cu *.md *.toml .clang-*) Makefile LICENSE .gitignore .ci \
	    api docs examples lib load scripts tests models/README.md | tar -x -C build/ponder-$(VERSION)
	tar -czf ponder-$(VERSION).tar.gz -C build ponder-$(VERSION)

clean:
	rm -rf build ponder ponder-*.tar.gz

include $(sort $(wildcard tests/*.mk))
-include $(wildcard build/*/*.d build/*/*/*.d build/*/*/*/*.d)
%.h: ;  # a header that has moved since the last build is no error
