PYTHON ?= python3
NEWEST_PYTHON ?= $(PYTHON)
# Without root or Slurm this is empty, and the Slurm tests skip and say why.
SANDBOX = $(shell [ "$$(id -u)" = 0 ] && [ -x /usr/sbin/slurmctld ] && echo scripts/slurm-sandbox)
PARALLEL = --numprocesses auto --maxprocesses 8
OLD_RAYS = 2.47.1 2.49.2
# `make test-all` widens these three, which keep `make test` under half an hour on two cores.
ON_OLD_RAYS = ray and not slow
EXCEPT = and not extended
# These are about scheduling and storage, in which the version of Python plays the least part.
NOT_ON_NEWEST = card_limits core_machine disk_budget engines freeze_thaw gpu_lost object_storage \
	packing pausing pool recovery resizing schedulers sharing simulate sizing
# The libraries that `make compat` tries take several GB.
COMPAT_VENV ?= .venv-compat
# Tests start thousands of Pythons, and each would compile tuneyard anew.
unexport PYTHONDONTWRITEBYTECODE
# Compiling is half of an install's time, and few of the modules are ever imported.
INSTALL = pip install --quiet --no-compile

.PHONY: demo quick test test-all test-slow test-oldest test-newest test-ray test-slurm lint bench compat clean

demo: .venv-demo/ready
	.venv-demo/bin/tuneyard demo

quick: .venv-test/ready
	.venv-test/bin/pytest -m "not (slow or ray or slurm)" $(PARALLEL)

# What CI runs. The parts go side by side, the longest first, since some mostly wait.
test:
	$(PYTHON) -m compileall -q src
	$(MAKE) --jobs 3 --output-sync --keep-going \
		test-slow test-slurm test-ray test-oldest test-newest $(OLD_RAYS:%=test-ray-%) lint

test-all:
	$(MAKE) test EXCEPT="" NOT_ON_NEWEST="" ON_OLD_RAYS="ray"

test-slow: .venv-dev/ready
	.venv-dev/bin/pytest -m "slow and not (ray or slurm) $(EXCEPT)"

# The quick tests: with the lowest dependencies that we allow, and on the newest Python.
test-newest: IGNORED = $(NOT_ON_NEWEST:%=--ignore tests/test_%.py)
test-oldest test-newest: test-%: .venv-%/ready
	.venv-$*/bin/pytest -m "not (slow or ray or slurm)" $(IGNORED)

test-slurm: .venv-dev/ready
	$(SANDBOX) .venv-dev/bin/pytest -m "slurm $(EXCEPT)"

test-ray: .venv-dev/ready
	.venv-dev/bin/pytest -m "ray $(EXCEPT)"

test-ray-%: .venv-ray-%/ready
	.venv-ray-$*/bin/python -m pytest -m "$(ON_OLD_RAYS) $(EXCEPT)"

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

# Peers must not pay for compiling inside a measurement.
.venv-bench/ready: INSTALL = pip install --quiet
bench: .venv-bench/ready
	.venv-bench/bin/python -m compileall -q src
	.venv-bench/bin/python -m benchmarks $(ARGS)

compat: $(COMPAT_VENV)/ready
	$(COMPAT_VENV)/bin/python -m compat --ray $(COMPAT_VENV)/ray $(ARGS)

# Ray is moved to a folder of its own, so that one environment serves with and without it.
$(COMPAT_VENV)/ready: pyproject.toml compat/requirements.txt
	$(PYTHON) -m venv $(COMPAT_VENV)
	$(COMPAT_VENV)/bin/$(INSTALL) --editable . --requirement compat/requirements.txt
	$(COMPAT_VENV)/bin/$(INSTALL) --no-deps --upgrade --target $(COMPAT_VENV)/ray \
		"$$($(COMPAT_VENV)/bin/pip freeze | grep ^ray==)"
	$(COMPAT_VENV)/bin/pip uninstall --quiet --yes ray
	touch $@

# An older Ray, in front of the other packages of .venv-dev.
.PRECIOUS: .venv-ray-%/ready
.venv-ray-%/ready: .venv-dev/ready
	$(PYTHON) -m venv .venv-ray-$*
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv-dev/lib/*/site-packages)')" \
		>"$$(echo .venv-ray-$*/lib/*/site-packages)/dev.pth"
	.venv-ray-$*/bin/$(INSTALL) "ray[rllib]==$*"
	touch $@

.venv-oldest/ready: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	sed -nE 's/.*"([A-Za-z-]+)>=([0-9.]+)".*/\1==\2/p' pyproject.toml >.venv-oldest/floors.txt
	.venv-oldest/bin/$(INSTALL) --editable ".[test]" --constraint .venv-oldest/floors.txt
	touch $@

.venv-newest/ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/$(INSTALL) --editable ".[test]"
	touch $@

# One environment for each extra, so that the demo does not wait for PyTorch or Ray.
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/$(INSTALL) --editable ".[$*]"
	touch $@

clean:
	rm -rf .venv-*
