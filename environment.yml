# From the repository's root: conda env create -f environment.yml
name: fmc-utils
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - -e .[dev]
