# The CPU kernels: their tests on each instruction set, and their speed beside llama.cpp's.

build/test_all: build/sanitized/tests/plain.o
