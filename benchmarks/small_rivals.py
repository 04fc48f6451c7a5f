"""What a statistician would fit to a small table. Each gives the test rows' log-likelihoods."""

import numpy as np
from scipy import stats
from sklearn.calibration import CalibratedClassifierCV
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern, WhiteKernel
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.svm import SVC

Array = np.ndarray
_TUNING_ROWS = 500  # the kernel's settings are fitted on so many; all rows then predict


def standardised(x: Array, new: Array) -> tuple[Array, Array]:
    std = np.where(x.std(0) > 0, x.std(0), 1)
    return (x - x.mean(0)) / std, (new - x.mean(0)) / std


def gaussian_process(x: Array, y: Array, new: Array, truth: Array) -> Array:
    """With a length scale for each input. The marginal likelihood chooses those, the noise, an RBF
    or a Matérn kernel, and whether to take the logarithm of positive targets."""
    (x, new), fits, some = standardised(x, new), [], slice(_TUNING_ROWS)
    for logged in (False, True)[: 1 + (min(y.min(), truth.min()) > 0)]:
        values = np.log(y) if logged else y
        log_slope = -np.log(values[some].std()) - logged * values[some]
        scales = np.full(x.shape[1], x.shape[1] ** 0.5 / 2)
        for shape in (RBF(scales, (1e-2, 1e3)), Matern(scales, (1e-2, 1e3), nu=2.5)):
            kernel = 1.0 * shape + WhiteKernel(0.1, (1e-6, 2))
            gp = GaussianProcessRegressor(kernel, normalize_y=True).fit(x[some], values[some])
            fits.append((gp.log_marginal_likelihood_value_ + log_slope.sum(), logged, gp.kernel_))
    _, logged, kernel = max(fits, key=lambda fit: fit[0])
    values, truth = (np.log(y), np.log(truth)) if logged else (y, truth)
    gp = GaussianProcessRegressor(kernel, optimizer=None, normalize_y=True).fit(x, values)
    return stats.norm(*gp.predict(new, return_std=True)).logpdf(truth) - logged * truth


def classifier(x: Array, y: Array, new: Array, truth: Array) -> Array:
    """A logistic regression and an SVM, each tuned by cross-validation: a row for each."""
    (x, new), strengths = standardised(x, new), np.logspace(-2, 3, 6)
    folds = KFold(5, shuffle=True, random_state=0)
    svm = CalibratedClassifierCV(SVC(), cv=KFold(3), ensemble=False)
    widths = np.array([0.1, 0.3, 1, 3]) / x.shape[1]
    searches = {
        LogisticRegression(max_iter=1000): {"C": strengths},
        svm: {"estimator__C": strengths[1:5], "estimator__gamma": widths},
    }

    def log_likelihoods(model: GridSearchCV, x: Array, y: Array) -> Array:
        probs = (model.predict_proba(x) * (model.classes_ == y[:, None])).sum(1)
        return np.log(probs.clip(1e-4))

    def score(*arguments: Array) -> float:
        return log_likelihoods(*arguments).mean()

    tuned = [
        GridSearchCV(m, grid, scoring=score, cv=folds).fit(x, y) for m, grid in searches.items()
    ]
    return np.stack([log_likelihoods(model, new, truth) for model in tuned])
