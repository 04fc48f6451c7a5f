# Tests every change, and deploys the published outputs from main.
# In the repository's settings, set the source of Pages to "GitHub Actions".
name: Test and deploy

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install, with a CPU build of torch
        run: make setup-dev TORCH_INDEX=https://download.pytorch.org/whl/cpu
      - run: .ci/run
      - name: Replace the quick site with the published one
        run: make html REPOSITORY="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - uses: actions/upload-pages-artifact@v5
        with:
          path: _build/html
      - name: Gather the downloadable notebooks and the wheel
        run: |
          mkdir _build/notebooks
          cp _build/html/_sources/book/*/*.ipynb _build/html/_static/*.whl _build/notebooks
      - uses: actions/upload-artifact@v7
        with:
          name: notebooks
          path: _build/notebooks

  # Colab opens only notebooks that are in a repository. This job owns the branch `notebooks`.
  notebooks:
    if: github.event_name == 'push'
    needs: test
    runs-on: ubuntu-24.04
    concurrency: notebooks
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: notebooks
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh auth setup-git
          git init --quiet --initial-branch notebooks
          git add .
          git -c user.name=github-actions -c user.email=github-actions@users.noreply.github.com \
            commit --quiet --message "Notebooks built from $GITHUB_SHA"
          git push --force "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" notebooks

  deploy:
    if: github.event_name == 'push'
    needs: test
    runs-on: ubuntu-24.04
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
