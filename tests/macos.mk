# make lint-macos: compiles and links the program for both kinds of Mac, with the clang and the system headers that
# zig brings. That shows a header, a name or a call which macOS lacks. Nothing is run.

.PHONY: lint-macos

ZIG_VERSION := 0.17.1
ZIG_FOLDER  := build/zig-$(ZIG_VERSION)
ZIG         := $(ZIG_FOLDER)/ziglang/zig
ZIG_CC      := ZIG_GLOBAL_CACHE_DIR=build/macos/cache ZIG_LOCAL_CACHE_DIR=build/macos/cache $(ZIG) cc \
               -O0 -g0 -fno-sanitize=undefined
MAC_COMPILE  = $(ZIG_CC) -std=c11 -D_GNU_SOURCE -I. -isystem build/macos/include $(WARNINGS) -Werror \
               -DEVERY_SIMD_SET $(if $(LIBEDIT),-DHAS_LIBEDIT)

# It takes 400 MB, and so is not among the packages of `make test`.
$(ZIG): | venv
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --target $(ZIG_FOLDER) ziglang==$(ZIG_VERSION)

# This machine's libraries stand in for the Mac's. Their headers are copied, so that no other of Linux's is found,
# and each name that they export becomes an empty function.
MAC_HEADERS   := cjson/cJSON.h pcre2.h utf8proc.h $(if $(LIBEDIT),editline/readline.h histedit.h)
MAC_LIBRARIES := cjson pcre2-8 utf8proc $(LIBEDIT:-l%=%)

build/macos/include/%.h:
	@mkdir -p $(@D)
	cp $$($(CC) $(CPPFLAGS) -DPCRE2_CODE_UNIT_WIDTH=8 -M -include $*.h -x c /dev/null | grep -o '[^ ]*/$*\.h') $@

build/macos/libraries.c:
	@mkdir -p $(@D)
	nm -D --defined-only $(foreach name,$(MAC_LIBRARIES),$$($(CC) $(LDFLAGS) -print-file-name=lib$(name).so)) | \
	    awk 'NF == 3 { sub(/@.*/, "", $$3); print "void " $$3 "(void) {}" }' | sort -u > $@

# zig names a set by a CPU that has it, and not by -march.
MAC_FOR_neon      := -mcpu=generic
MAC_FOR_neon-dot  := -mcpu=apple_m1
MAC_FOR_neon-i8mm := -mcpu=apple_m2
mac_flags_for      = $(or $(MAC_FOR_$(1)),$(filter-out -march=% -mtune=%,$(FOR_$(1)))) \
                     -Dcpu_kernels=cpu_$(subst -,_,$(1))

# $(1) is an architecture.
define mac
MAC_OBJECTS := $(patsubst %.c,build/macos-$(1)/%.o,main.c $(filter-out cpu.c,$(SOURCES)))
MAC_KERNELS := $(SETS_$(1):%=build/macos-$(1)/cpu-%.o)

$$(MAC_OBJECTS) $$(MAC_KERNELS): $(ZIG) $(MAC_HEADERS:%=build/macos/include/%)
$$(MAC_OBJECTS): build/macos-$(1)/%.o: %.c
	@mkdir -p $$(@D)
	$$(MAC_COMPILE) -target $(1)-macos -MMD -c -o $$@ $$<
$$(MAC_KERNELS): build/macos-$(1)/cpu-%.o: cpu.c
	@mkdir -p $$(@D)
	$$(MAC_COMPILE) -target $(1)-macos $$(call mac_flags_for,$$*) -MMD -c -o $$@ $$<
build/macos-$(1)/ponder: $$(MAC_OBJECTS) $$(MAC_KERNELS) build/macos/libraries.c
	$(ZIG_CC) -target $(1)-macos -w -o $$@ $$^
endef
$(eval $(call mac,aarch64))
$(eval $(call mac,x86_64))

lint-macos: build/macos-aarch64/ponder build/macos-x86_64/ponder
