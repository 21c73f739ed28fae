# What the tests and the linters need of the libraries and of python/.

.PHONY: lint-package

test-sdk test-slow coverage: library

lint-python: lint-package
lint-package: | venv
	$(PYTHON) -m mypy --config-file= --strict --cache-dir build/mypy python/ponder
	$(PYTHON) -m mypy --cache-dir build/mypy-hook python/hatch_build.py
