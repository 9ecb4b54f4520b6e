PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/.installed

.PHONY: figures test test-profiles lint notebooks

figures: $(READY)
	$(BIN)/fmc figures $(ARGS)

# The notebooks' stored outputs come from a CPU. Each worker takes whole files, on one core,
# and the notebooks, which take longest, go first.
test: lint
	FMC_DEVICE=cpu OMP_NUM_THREADS=1 $(BIN)/pytest -q -n logical --maxprocesses 4 --dist loadfile \
		--no-loadscope-reorder --nbval --nbval-current-env notebooks tests \
		--ignore tests/test_profiles.py

# The study and paper profiles, on miniature data. With `test`, a slow CPU would exceed CI's limit.
test-profiles: $(READY)
	FMC_DEVICE=cpu OMP_NUM_THREADS=1 $(BIN)/pytest -q -n logical --maxprocesses 4 tests/test_profiles.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Refresh the outputs stored in the notebooks.
notebooks: $(READY)
	FMC_DEVICE=cpu TQDM_DISABLE=1 $(BIN)/jupyter nbconvert --execute --inplace \
		--ExecutePreprocessor.extra_arguments=--IPKernelApp.capture_fd_output=False \
		--ExecutePreprocessor.record_timing=False --coalesce-streams notebooks/*.ipynb

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

$(READY): .venv/pyvenv.cfg pyproject.toml
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
