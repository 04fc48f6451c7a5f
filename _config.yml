title: Partial Bayes and gradient estimation, executed
author: The pbnn_core contributors
copyright: "2026"
only_build_toc_files: false
exclude_patterns: [_build, "**.ipynb_checkpoints", book/reference/measured]

# Chapters are executed by papermill, through `make book` or `make publish`.
execute:
  execute_notebooks: "off"

bibtex_bibfiles: [book/reference/references.bib]

parse:
  myst_enable_extensions: [amsmath, colon_fence, dollarmath, substitution]

sphinx:
  extra_extensions:
    - sphinx.ext.autodoc
    - sphinx.ext.napoleon
    - sphinx.ext.viewcode
    - sphinx-mathjax-offline
  config:
    include_patterns: ["book/**"]
    html_static_path: [book/_static]
    html_css_files: [book.css]
    html_js_files: [book.js]
    nb_code_prompt_show: Show the code
    nb_code_prompt_hide: Hide the code
    html_context:
      default_mode: auto
    html_theme_options:
      navbar_persistent: []
    mathjax3_config:
      tex:
        macros:
          E: '\mathbb{E}'
          KL: '\operatorname{KL}'
          Var: '\operatorname{Var}'
          N: '\mathcal{N}'
          D: '\mathcal{D}'
          wB: '{w^{B}}'
          argmin: '\operatorname*{arg\,min}'
          argmax: '\operatorname*{arg\,max}'
    math_eqref_format: "Eq. ({number})"
    bibtex_reference_style: author_year
    autodoc_member_order: bysource
    autodoc_typehints: none
    autodoc_inherit_docstrings: false
