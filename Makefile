# make run        install what is missing, build, fetch a model and serve it (MODEL=..., PORT=..., FLAGS=...)
# make test       install what is missing, build, and run the C tests and the SDK tests
# make test-all   those, and the heavy ones: emulated CUDA, every CUDA target, a browser, qemu, ThreadSanitizer
# make test-real  the real thinking model, end to end (downloads 6 GB)
# make            build ./ponder, and install nothing (ARCH=... for one kind of CPU alone)
# Also: library, install (PREFIX=...), dist, lint, format, coverage, mutants, fuzz, soak, bench, test-agents,
# emulated, gpu-kit, gpu-check, clean
#
# This file keeps to what GNU make 3.81 knows, since that is the make of macOS.

ARCH     ?= native
CFLAGS   ?= -O3 -g
PREFIX   ?= /usr/local
PORT     ?= 8000
JOBS     ?= $(shell getconf _NPROCESSORS_ONLN)
WARNINGS := -Wall -Wextra -Wshadow
# No fused multiply-add but those written out: a row's bits must not depend on the loop that computed it.
COMPILE   = $(CC) -std=c11 -D_GNU_SOURCE -I. -pthread -march=$(ARCH) -ffp-contract=off -fno-math-errno \
            -fvisibility=hidden $(WARNINGS) $(CPPFLAGS)
NEEDED   := -pthread -lcjson -lpcre2-8 -lutf8proc -lm
VERSION  := $(shell sed -n 's/.*PONDER_VERSION "\(.*\)"/\1/p' ponder.h)
TARGET   := $(shell $(CC) -dumpmachine)
MACOS    := $(findstring -apple-,$(TARGET))

# Apple's compiler does not look where Homebrew puts things. scripts/setup.sh reads these two as well.
HOMEBREW := $(if $(MACOS),$(shell brew --prefix 2> /dev/null))
ifneq ($(HOMEBREW),)
export CPPFLAGS += -I$(HOMEBREW)/include
export LDFLAGS  += -L$(HOMEBREW)/lib
endif

# `ponder chat` edits its lines with libedit, if that is here. `make LIBEDIT=` builds without it.
LIBEDIT  := $(shell $(CC) $(CPPFLAGS) -E -include editline/readline.h -x c /dev/null > /dev/null 2>&1 && echo -ledit)
LIBS     := $(NEEDED) $(LIBEDIT)
COMPILE  += $(if $(LIBEDIT),-DHAS_LIBEDIT)

DEFAULT_MODEL  := Qwen/Qwen3-0.6B-FP8
FALLBACK_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

SOURCES := $(filter-out main.c test_all.c,$(wildcard *.c load/*.c api/*.c lib/*.c))
OBJECTS := $(SOURCES:%.c=build/release/%.o)
PAGE    := $(wildcard api/page*.html api/page*.css api/page*.js)
.PHONY: run library missing-headers install dist clean FORCE
.DEFAULT_GOAL := ponder
.DELETE_ON_ERROR:
MAKEFLAGS += --no-print-directory

# ---- Instruction sets ----
# Unless ARCH is given, ./ponder runs on any CPU of its architecture. cpu.c is compiled once for each set, and all
# else for the oldest. load/simd_sets.c chooses a set at the start, and must ask the CPU for all that these allow.

MACHINE := $(patsubst arm64,aarch64,$(firstword $(subst -, ,$(TARGET))))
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
	$(call compile_for,$*) -fPIC $(CFLAGS) -g1 -MMD -c -o $@ $<

SETS := $(if $(filter file,$(origin ARCH)),$(SETS_$(MACHINE)))
ifneq ($(SETS),)
OBJECTS := $(SETS:%=build/release/cpu-%.o) $(filter-out %/cpu.o,$(OBJECTS))
build/release/%.o: ARCH := $(OLDEST_$(MACHINE)) -DEVERY_SIMD_SET
# This would else inherit that from whichever object asked for it first.
build/choice: ARCH := $(ARCH)
endif

# ---- The program ----

ponder: $(OBJECTS) build/release/main.o
	$(CC) $(LDFLAGS) -o $@ $^ $(LIBS)

# Each way of building has a folder of its own: $(1) is its name and $(2) its flags.
define variant
build/$(1)/%.o: %.c build/choice
	@mkdir -p $$(@D)
	$$(COMPILE) $(2) -MMD -c -o $$@ $$<
build/$(1)/api/page.o: $(PAGE)
build/$(1)/ponder: $(SOURCES:%.c=build/$(1)/%.o) build/$(1)/main.o
	$$(CC) $(2) $$(LDFLAGS) -o $$@ $$^ $$(LIBS)
endef

# The program and the libraries share their objects. With names hidden, -fPIC costs no instruction in the kernels.
$(eval $(call variant,release,-fPIC $$(CFLAGS)))

# This file changes when the compiler or the CPU does, and so everything is built again.
build/choice: FORCE
	@mkdir -p $(@D)
	@{ echo $(SETS); $(COMPILE) -fPIC -dM -E -x c /dev/null | sort; } > $@.new; cmp -s $@.new $@ || mv $@.new $@

# ---- CUDA, if there is a compiler for it ----
# make NVCC=              builds without it
# make CUDA_ARCH="80 90"  builds for these cards, not for the one that is here

NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))

# This file changes when the choice of compiler or cards does, and so ./ponder is built again.
build/release/main.o: build/cuda/choice
build/cuda/choice: FORCE
	@mkdir -p $(@D)
	@echo '$(COMPILE_CUDA)' | cmp -s - $@ || echo '$(COMPILE_CUDA)' > $@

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
COMPILE_CUDA = $(NVCC) $(CUDA_FLAGS) -Xcompiler -fPIC $(GENCODE)
CUDA_OBJECT := build/cuda/cuda.o
NVCC_FAILED = { echo "make: $(NVCC) failed. It must be of CUDA 12.0 or later, and accept this machine's g++" \
                     "(NVCCFLAGS='-ccbin g++-12' names another). \`make NVCC=\` builds for the CPU alone." >&2; exit 1; }

ponder: $(CUDA_OBJECT)
ponder: LIBS += $(CUDA_LIBS)

$(CUDA_OBJECT): $(CUDA_SOURCE) build/cuda/choice
	$(COMPILE_CUDA) -c -o $@ $< || $(NVCC_FAILED)
endif

# ---- The libraries ----
# The linker takes from an archive of all objects what the public calls need, and so neither server nor terminal.
# Public structs may grow, and callers allocate them. So the shared library's name holds the whole version.

NAME_OF_CALL := s/^PUBLIC [^(]*[ *]\([a-z_]*\)(.*/\1/p
PUBLIC_CALLS := error_set $(shell sed -n '$(NAME_OF_CALL)' ponder.h)
PUBLIC_PARTS  = $(foreach name,$(PUBLIC_CALLS),-u $(if $(MACOS),_)$(name)) build/parts.a

ifeq ($(MACOS),)
SHARED    := libponder.so
SONAME    := libponder.so.$(VERSION)
AS_SHARED := -shared -Wl,-soname,$(SONAME),--version-script=build/exports,--no-undefined,-z,nodelete
LOCALIZE  := objcopy --localize-hidden
else
SHARED    := libponder.dylib
SONAME    := libponder.$(VERSION).dylib
AS_SHARED := -dynamiclib -install_name @rpath/$(SONAME)
# Apple's linker has done that already.
LOCALIZE  := true
endif

library: build/libponder.a build/$(SHARED)

build/parts.a: $(OBJECTS)
	rm -f $@
	$(AR) rcs $@ $^

# This one is a single object, in which all other names are local. It runs on the CPU alone.
build/libponder.a: build/parts.a
	$(CC) -r -nostdlib -o build/libponder.o $(PUBLIC_PARTS)
	$(LOCALIZE) build/libponder.o
	rm -f $@
	$(AR) rcs $@ build/libponder.o

# It is never unloaded, since cJSON keeps pointers to its allocator.
# The list of exports keeps in the names of CUDA's runtime and of C++, which -fvisibility does not reach.
build/$(SHARED): build/parts.a $(CUDA_OBJECT) build/cuda/choice
	echo '{ global: $(PUBLIC_CALLS:=;) local: *; };' > build/exports
	$(CC) $(LDFLAGS) $(AS_SHARED) -o $@ $(CUDA_OBJECT) $(PUBLIC_PARTS) $(NEEDED) $(CUDA_LIBS)

# Python's build asks, so that it can name what to install before it compiles anything.
missing-headers:
	@for header in stdio.h cjson/cJSON.h pcre2.h utf8proc.h; do \
	    $(CC) $(CPPFLAGS) -DPCRE2_CODE_UNIT_WIDTH=8 -E -include $$header -x c /dev/null > /dev/null 2>&1 || echo $$header; \
	done

# ---- Running and installing ----

run:
	@scripts/setup.sh build
	@$(MAKE) -s -j$(JOBS) ponder
	@model='$(or $(MODEL),$(DEFAULT_MODEL))'; \
	if [ -z '$(MODEL)' ] && ! ./ponder run "$$model" Hello --max-tokens 1 --device cpu < /dev/null > /dev/null; then \
	    echo "make run: $$model cannot be used, for the reason above. Taking $(FALLBACK_MODEL)" >&2; \
	    model=$(FALLBACK_MODEL); \
	fi; \
	exec ./ponder serve "$$model" --port $(PORT) $(FLAGS)

FOLDERS := bin lib/ponder lib/pkgconfig include/ponder/lib share/man/man1 share/bash-completion/completions \
           share/zsh/site-functions
into     = '$(DESTDIR)$(PREFIX)/$(1)'

# Given both libraries in one folder, -lponder takes the shared one, which the loader may then not find. So lib/
# offers the linker only libponder.a. ponder.pc points it to lib/ponder/, and tells the loader where to look.
install: ponder library $(addprefix build/ponder.,pc 1 bash zsh)
	install -d $(foreach folder,$(FOLDERS),$(call into,$(folder)))
	install ponder $(call into,bin)
	install -m 644 build/ponder.1 $(call into,share/man/man1)
	install -m 644 build/ponder.bash $(call into,share/bash-completion/completions/ponder)
	install -m 644 build/ponder.zsh $(call into,share/zsh/site-functions/_ponder)
	install -m 644 build/libponder.a $(call into,lib)
	install build/$(SHARED) $(call into,lib/$(SONAME))
	ln -sf ../$(SONAME) $(call into,lib/ponder/$(SHARED))
	install -m 644 build/ponder.pc $(call into,lib/pkgconfig)
	install -m 644 ponder.h $(call into,include/ponder)
	install -m 644 lib/types.h $(call into,include/ponder/lib)

build/ponder.1: ponder
	./ponder manual > $@
build/ponder.bash build/ponder.zsh: build/ponder.%: ponder
	./ponder completions $* > $@

build/ponder.pc: FORCE
	@mkdir -p $(@D)
	@rm -f $@
	@echo 'prefix=$(if $(filter /%,$(firstword $(PREFIX))),,$(CURDIR)/)$(PREFIX)' | sed 's/ /\\ /g' > $@
	@printf '%s\n' 'libdir=$${prefix}/lib' 'includedir=$${prefix}/include' '' \
	    'Name: ponder' 'Description: An inference engine for reasoning models' 'Version: $(VERSION)' \
	    'Cflags: -I$${includedir}/ponder' \
	    'Libs: -L$${libdir}/ponder -L$${libdir} -Wl,-rpath,$${libdir} -lponder' \
	    'Libs.private: $(NEEDED)' >> $@

dist:
	rm -rf build/ponder-$(VERSION) && mkdir -p build/ponder-$(VERSION)
	tar -cf - --exclude=__pycache__ --exclude='libponder.*' $(wildcard *.[ch] *.cu *.md *.toml .clang-*) Makefile LICENSE .gitignore .ci \
	    api docs examples lib load python scripts tests models/README.md | tar -xf - -C build/ponder-$(VERSION)
	tar -czf ponder-$(VERSION).tar.gz -C build ponder-$(VERSION)

clean:
	rm -rf build ponder ponder-*.tar.gz

include $(sort $(wildcard tests/*.mk))
-include $(wildcard build/*/*.d build/*/*/*.d build/*/*/*/*.d)
%.h: ;  # a header that has moved since the last build is no error
