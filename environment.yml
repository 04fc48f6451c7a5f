# conda env create -f environment.yml && conda activate pbnn-book && make book
name: pbnn-book
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - numpy=2.4
  - scipy
  - pandas
  - scikit-learn
  - seaborn=0.13.2
  - tqdm
  - joblib
  - pooch
  - jupyter-book=1.0.4.post1
  - sphinx-book-theme=1.2.0
  - pydata-sphinx-theme=0.16.1
  - myst-nb=1.4.0
  - jupytext=1.19
  - papermill=2.7.0
  - nbval=0.11.0
  - ipykernel=7.4
  - hatchling
  - pytest=9
  - make
  - pip
  - pip:
      # From pip, which gives the owner of a GPU a CUDA build.
      - torch==2.13.0
      - transformers==5.27.1
      - pyro-ppl==1.9.2
      - sphinx-mathjax-offline==0.0.2
