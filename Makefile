# Plain assignments, so that only the command line sets these, never a stray environment variable.
export PROFILE =
export DEVICE =
export SEED =
export JOBS =
export SCHEDULER =
export CHAPTERS =
export CHAPTER =
export FRESH =
export GRAPHS =
export REPOSITORY =
# File and column names go to the runner unexpanded and past no shell, so any character is safe.
define pass_on
unexport $(1)
export REPORT_$(1) := $$(if $$(filter command line,$$(origin $(1))),$$(value $(1)))
endef
$(foreach name,DATA TARGET PREDICT IGNORE GROUPS TASK OUT SHEET HEADER SEP DECIMAL DAY_FIRST YEAR_FIRST FIRST_YEAR TOTALS ENCODING MISSING TEXT,$(eval $(call pass_on,$(name))))
ONLY =
PORT = 8000
PYTHON = python3
# The environment remembers where its torch came from. An empty TORCH_INDEX= means the usual index.
TORCH_INDEX = $(shell $(LAST_INDEX))

# The active conda environment if it was made from environment.yml, and otherwise .venv.
ifeq ($(notdir $(CONDA_PREFIX)),pbnn-book)
ENV = $(CONDA_PREFIX)
PINS =
else
ENV = .venv
PINS = -c constraints.txt
endif
PY = "$(ENV)/bin/python"
PIP = $(PY) -m pip install --quiet --disable-pip-version-check $(PINS)
PYTEST = $(PY) -m pytest -q -n auto --maxprocesses 4 --dist loadfile
TORCH = $(shell grep '^torch==' constraints.txt)
LAST_INDEX = cat "$(ENV)/.torch-index" 2>/dev/null
WANTED = $(shell cat pyproject.toml constraints.txt | cksum) $(CURDIR) $(TORCH_INDEX)
# PYTHON only makes the environment, so it need not be named again.
BARE_PY = $(if $(wildcard $(ENV)/.installed-*),$(PY),$(PYTHON))

# Only torch comes from TORCH_INDEX, which lacks the pinned versions of its dependencies. To pip, all
# builds of a version are equal, so a new index must force it. The old build's NVIDIA libraries go
# too, since those of CUDA 12 and 13 overwrite each other's files.
PIP_TORCH = $(PIP) --no-deps $(if $(TORCH_INDEX),--index-url "$(TORCH_INDEX)") $(TORCH)
define install_torch
if [ "$$($(LAST_INDEX))" = "$(TORCH_INDEX)" ]; then $(PIP_TORCH); else \
	$(PIP_TORCH) --force-reinstall; \
	rm -f "$(ENV)"/.installed-*; \
	old=$$($(PY) -m pip freeze | sed -n 's/^\(nvidia[-_][^=]*\)==.*/\1/p'); \
	[ -z "$$old" ] || $(PY) -m pip uninstall --quiet --yes $$old; \
	echo "$(TORCH_INDEX)" > "$(ENV)/.torch-index"; \
fi
endef

# $(call install,EXTRA): the stamp is written last, so an interrupted install is taken up again.
define install
@if [ "$$(cat "$(ENV)/.installed-$(1)" 2>/dev/null)" != "$(WANTED)" ]; then \
	set -e; \
	echo "Installing the $(1) dependencies into $(ENV); the first time takes a few minutes."; \
	if [ "$(ENV)" = .venv ] && ! ls .venv/.installed-* >/dev/null 2>&1; then \
		$(PYTHON) -m venv --clear .venv; \
	fi; \
	$(install_torch); \
	$(PIP) --editable ".[$(1)]"; \
	echo "$(WANTED)" > "$(ENV)/.installed-$(1)"; \
fi
endef

.DEFAULT_GOAL = help
.NOTPARALLEL:
.PHONY: help book html report publish baseline sync explorable lab serve test test-site bench lint options setup setup-dev setup-chapters

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F'|' '{printf "make %-10s %s\n", $$1, $$2}'

book: setup-chapters ## Execute the chapters and build _build/html; takes PROFILE= DEVICE= CHAPTERS= JOBS= SEED= SCHEDULER= FRESH= GRAPHS=
html: setup ## Build _build/html from the published outputs, with no training; takes REPOSITORY=
report: setup ## Fit and report on your own table; takes DATA= TARGET= PREDICT= IGNORE= GROUPS= OUT=
publish: setup-chapters ## Run the full profile and replace the published outputs; takes CHAPTERS= FRESH=
baseline: setup-chapters ## Run the quick profile and replace nbval's baselines; takes CHAPTERS=
sync: setup ## Copy edits of a chapter's text into its published notebook
book html report publish baseline sync:
	@$(PY) -m tools $@

explorable: setup ## Compute the fits that the front page lets a reader choose from
	@$(PY) -m tools.explorable

lab: setup-chapters ## Open a scratch quick copy in JupyterLab; takes CHAPTER=
	$(call install,lab)
	@$(PY) -m tools lab

serve: ## Show the site on this computer; takes PORT=
	@test -f _build/html/index.html || $(MAKE) --no-print-directory html
	@$(PYTHON) -m http.server --bind 127.0.0.1 --directory _build/html $(PORT)

test: setup-dev setup-chapters ## Unit tests, doctests, pairing checks and nbval
	$(PYTEST)
	$(PYTEST) --nbval --nbval-current-env tests/baseline

test-site: setup-dev setup-chapters ## Test the site in Chromium (it must be on PATH), a cluster, a pretend GPU and installing
	$(PYTEST) -m site tests/site tests/system

bench: setup ## Measure against peers, and rewrite the book's benchmark tables; takes ONLY=
	$(call install,bench)
	@# Their dependency torchvision is never used, and cannot load beside a CPU-only torch.
	@$(PIP) --no-deps laplace-torch==0.5.1 backpack-for-pytorch==1.7.1 curvlinops-for-pytorch==3.0.1
	@# lifelines would downgrade pandas, and serves only NGBoost's survival models.
	@$(PIP) --no-deps ngboost==0.6.2 lifelines==0.30.3
	@$(PY) -m benchmarks $(ONLY)

lint: setup-dev ## ruff, mypy and the import layers
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	"$(ENV)/bin/lint-imports"

options:
	@$(BARE_PY) -m tools.platforms
	@$(BARE_PY) -m tools.options

setup: options
	$(call install,book)
	$(if $(SCHEDULER),$(call install,dask))

# Chapter 20 runs a pretrained transformer. Only the targets that execute chapters need its library.
setup-chapters: setup
	$(call install,transformers)

setup-dev: setup
	$(call install,dev)
