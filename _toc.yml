format: jb-book
root: book/index
parts:
  - caption: Start
    chapters:
      - file: book/run
      - file: book/notation
  - caption: Part I. Partial Bayesian networks
    numbered: 2
    chapters:
      - file: book/partial_bayes/01_points_to_posteriors
      - file: book/partial_bayes/02_partial_bayes_by_backprop
      - file: book/partial_bayes/03_the_papers_experiment
      - file: book/partial_bayes/04_does_it_approximate_a_bnn
      - file: book/partial_bayes/05_when_the_band_collapses
      - file: book/partial_bayes/06_the_laplace_posterior
      - file: book/partial_bayes/07_real_data
      - file: book/partial_bayes/08_your_own_data
  - caption: Part II. Discrete expectations
    numbered: 2
    chapters:
      - file: book/discrete/09_three_ways
      - file: book/discrete/10_double_control_variates
      - file: book/discrete/11_stein_operators
      - file: book/discrete/12_binary_vaes
  - caption: Part III. Intractable densities
    numbered: 2
    chapters:
      - file: book/scores/13_spectral_estimator
      - file: book/scores/14_family_of_estimators
      - file: book/scores/15_sampling
      - file: book/scores/16_functional_bnns
      - file: book/scores/17_bandits
      - file: book/scores/18_representations
  - caption: Part IV. Beyond the sources
    numbered: 2
    chapters:
      - file: book/together/19_learned_masks
      - file: book/together/20_what_a_small_posterior_buys
      - file: book/together/21_sequences_of_choices
      - file: book/together/22_scores_with_symmetry
      - file: book/together/open_directions
  - caption: Reference
    chapters:
      - file: book/reference/ledger
      - file: book/reference/equations
      - file: book/reference/results
      - file: book/reference/api
        sections:
          - file: book/reference/recipes
          - file: book/reference/modules
          - file: book/reference/formats
      - file: book/reference/benchmarks
      - file: book/reference/data
      - file: book/reference/bibliography
