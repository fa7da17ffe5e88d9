# Every target makes the environment that it needs.
PYTHON ?= python3
DEMO ?= --out runs/demo
LAB ?= .
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Quarto from the system if it is there, or else from conda-forge.
QUARTO_ENV := $(if $(shell command -v quarto),,.tools/bin/quarto)
WITH_QUARTO := $(if $(QUARTO_ENV),micromamba run -p $(CURDIR)/.tools)

GIT_URL := $(shell sed -n 's/^git_url *= *//p' settings.ini)

.PHONY: demo test test-slow lab docs export diagrams

demo: .venv/package
	$(BIN)/echodiffusion demo $(DEMO)

test: .venv/dev
	$(BIN)/ruff check nbs tests setup.py
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

test-slow: .venv/dev $(QUARTO_ENV)
	$(WITH_QUARTO) $(BIN)/pytest -m slow

lab: .venv/dev
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/nbs/course/01_tour.ipynb $(LAB)

docs: .venv/dev $(QUARTO_ENV)
	$(WITH_QUARTO) $(BIN)/nbdev_docs

export: .venv/dev $(QUARTO_ENV)
	perl -pi -e 's{git_url = \\".*?\\"}{git_url = \\"$(subst @,\@,$(GIT_URL))\\"}' nbs/*/*.ipynb
	$(BIN)/nbdev_clean
	$(BIN)/nbdev_export
	$(WITH_QUARTO) $(BIN)/nbdev_readme

diagrams:
	cd nbs/images && for file in *.dot; do dot -Tsvg $$file -o $${file%.dot}.svg; done
	cd nbs/images && for part in echo stft depth malf ewde noise unet regressor; do \
	  sed "s|// here|$$part [fillcolor=gold, penwidth=2]|" figure2.dot | dot -Tsvg -o figure2-$$part.svg; done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/package: settings.ini setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/dev: settings.ini setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ .venv/package

.tools/bin/quarto:
	@command -v micromamba >/dev/null || { echo "Install Quarto (quarto.org), or micromamba to fetch it."; exit 1; }
	micromamba create -y -q -p $(CURDIR)/.tools -c conda-forge quarto
