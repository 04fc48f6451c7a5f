"""The plain version of the objective that `fit` may differentiate by hand."""


def by_autograd(model, *batch, **options):
    return model.loss_terms(*batch, **options)
