# Earlier addresses of pages, from which the site redirects.
book/partial_bayes/05_real_data: book/partial_bayes/07_real_data
book/partial_bayes/06_your_own_data: book/partial_bayes/08_your_own_data
book/discrete/07_three_ways: book/discrete/09_three_ways
book/discrete/08_double_control_variates: book/discrete/10_double_control_variates
book/discrete/09_stein_operators: book/discrete/11_stein_operators
book/discrete/10_binary_vaes: book/discrete/12_binary_vaes
book/scores/11_spectral_estimator: book/scores/13_spectral_estimator
book/scores/12_family_of_estimators: book/scores/14_family_of_estimators
book/scores/13_sampling: book/scores/15_sampling
book/scores/14_functional_bnns: book/scores/16_functional_bnns
book/scores/15_bandits: book/scores/17_bandits
book/scores/16_representations: book/scores/18_representations
book/together/17_learned_masks: book/together/19_learned_masks
book/together/18_what_a_small_posterior_buys: book/together/20_what_a_small_posterior_buys
book/together/19_sequences_of_choices: book/together/21_sequences_of_choices
book/together/20_scores_with_symmetry: book/together/22_scores_with_symmetry
