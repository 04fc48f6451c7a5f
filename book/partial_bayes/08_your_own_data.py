# %% [markdown] tags=["book-only"]
# # Your own data
#
# Can you use this on a table of your own, without writing code? Yes. One command fits a model and
# saves it, a second predicts new rows with it, and a third writes a report that tells you whether
# that model deserves your trust.
#
# The third matters most. A model that did well on {ref}`the last chapter's tables <uci>` may do badly on yours, and
# its predictions will look just as confident. So this chapter is also a lesson in how to check any model. The report
# asks four questions, in the order in which you should ask them:
#
# 1. Was the file read as you meant it?
# 2. Is the model more accurate than simpler ones, on rows that it has not seen?
# 3. Does its uncertainty mean what it says?
# 4. Which columns does it rely on, and do those make sense?
#
# You need a table with one row for each case and one column to predict, the *target*. The other columns are the *inputs*.
# If the target is a number, the task is *regression*, and the model is {ref}`the regressor of the last chapter <recipe>`.
# If it is one of a few answers, or *classes*, the task is *classification*, and the model is its sibling
# {class}`~pbnn_core.PBNNClassifier`.
#
# ## Fit and predict
#
# Download the package, <!-- wheel -->, and install that file with `pip install`. This gives you the command `pbnn`, which
# works in any folder.
#
# ```bash
# pbnn fit sales.csv --target price --ignore id --out model.safetensors
# pbnn predict model.safetensors january.csv --out predicted.csv
# ```
#
# The first command learns to predict `price` from every other column but `id`, and saves the model in one file.
# The second applies that model to the rows of `january.csv`.
#
# The output is your table, with each cell as you typed it, and a few more columns. A number gets a `prediction`, its `std` and a
# 90% interval, which should hold the true value nine times in ten; a class gets the probability of
# each answer. A row is marked `unfamiliar`, with the
# `reason`, if it holds something that the model never learned from: a new category, a blank in a
# column that had none, or a value far out of range. Its interval is widened, or its probabilities
# are made less sure. That is a precaution and no guarantee, so look at those rows yourself.
#
# The model remembers how its table was read, because a short file often cannot show it. If January's
# product codes happen to be all digits they are still codes, and `01/02/2025` has its day where the
# training dates had it. Columns are matched by name.
#
# ## Ask for a report
#
# In a {doc}`clone of the repository <../run>`, one command runs this chapter on your file:
#
# ```bash
# make report DATA=sales.csv TARGET=price IGNORE=id
# ```
#
# It fits up to six models where `pbnn fit` fits one, and writes three files into `reports/sales/`:
#
# - `report.html`, the rest of this page without its code, in one file that needs no network;
# - `predictions.csv`, each row with a prediction by a model that had not seen it (above 20,000
#   rows, a fifth of them);
# - `model.safetensors`, fitted on all rows, for `pbnn predict` or {func}`pbnn_core.load`.
#
# The commands have {ref}`more options <table-options>`. What follows is the report for an example: the `concrete` table, with an identifier added and a few
# strengths blanked out. Your own report has the same sections, with {ref}`a few more tables <example-tables>`, and without the notes headed "The method".
# The folded cells hold the code, and they write the verdict from the results. In a downloaded notebook, set `data`,
# `target` and `options` in the next cell to get the verdict on your own table, with `profile = "full"`. Name a `folder`
# to keep the model and the predictions.

# %% tags=["parameters", "hide-cell"]
profile = "full"
device = "auto"
seed = 0
data = ""  # empty for the example
target = "strength"
options = {"ignore": ["batch"]}  # for report.read_problem
folder = ""  # empty for a temporary one

# %% tags=["hide-cell"]
import html
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from IPython.display import display
from scipy import stats
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import pbnn_core as pb
from pbnn_core import report
from pbnn_core.report import read_problem  # now, lest a warning of its imports pass for the table's

run = pb.runs.start(profile, device, seed)
scratch = tempfile.TemporaryDirectory()
out = Path(folder or scratch.name)
is_example, put_off = not data, []
if is_example:
    X, y = pb.datasets.load("concrete", as_frame=True)
    example = X.assign(strength=y.mask(y.index % 206 == 0), batch=[f"B{i:04}" for i in y.index])
    data = Path(scratch.name, "concrete.csv")
    report.write_csv(example, data)

with warnings.catch_warnings(record=True) as doubts:
    warnings.simplefilter("always", UserWarning)
    problem = read_problem(data, target, **options)
known, classify = problem.known, problem.is_classification
X, y = known[problem.features], known[target].to_numpy()
classes = np.unique(y) if classify else None
settings = run.size(quick={"steps": 20, "hidden": (16,), "members": 4}, full={})
settings["device"] = str(run.device)

# %% tags=["hide-cell"]
# The rivals: scikit-learn's models at their usual settings, on standardised and one-hot columns.
GUESS = "the commonest class" if classify else "the average"
MODELS = ["this model", "gradient boosting", "a linear model", f"always guessing {GUESS}"]

plain = X.select_dtypes(exclude="datetime").rename(columns="input {}".format)
for name, dates in X.select_dtypes("datetime").items():
    plain[f"days {name}"] = (dates - dates.min()).dt.days
    for part in ("month", "day_of_week", "hour"):
        plain[f"{part} {name}"] = getattr(dates.dt, part)


def rivals(train, test, seed):
    """Each one's predictions for the test rows: numbers, or a probability of each class."""
    numbers = SimpleImputer(add_indicator=True, keep_empty_features=True), StandardScaler()
    text = OneHotEncoder(handle_unknown="ignore", max_categories=50, sparse_output=False)
    is_number = make_column_selector(dtype_include="number")
    encoder = make_column_transformer((make_pipeline(*numbers), is_number), remainder=text)
    seen, unseen = encoder.fit_transform(plain.iloc[train]), encoder.transform(plain.iloc[test])
    leaf = int(np.clip(len(train) // 20, 2, 20))  # the usual 20 rows would stunt a small table
    trees = {"min_samples_leaf": leaf, "early_stopping": False, "random_state": seed}
    trees["max_iter"] = run.size(quick=10, full=100)
    if not classify:
        linear = RidgeCV(np.logspace(-3, 3, 13))
        models = HistGradientBoostingRegressor(**trees), linear, DummyRegressor()
        return [model.fit(seen, y[train]).predict(unseen) for model in models]
    linear = LogisticRegression(max_iter=1000)
    models = HistGradientBoostingClassifier(**trees), linear, DummyClassifier()
    return [probabilities(model.fit(seen, y[train]), unseen) for model in models]


def probabilities(model, rows):
    """A class that no training row had gets probability 0."""
    return model.predict_proba(rows) @ (model.classes_[:, None] == classes)


def squared_error(predicted, truth):
    if classify:
        return np.square(predicted - (truth[:, None] == classes)).sum(1)
    return np.square(predicted - truth)


# %% tags=["hide-cell"]
# The experiment: each fold of the rows is predicted by models fitted on the other folds.
LEVELS = [0.5, 0.8, 0.9, 0.95]


def on_fold(fold, seed):
    train, test = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
    rows, truth, generator = X.iloc[test], y[test], np.random.default_rng(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the final fit, below, gives the same ones
        model = problem.fit(train, progress=count == 1, random_state=seed, **settings)
        predict = (lambda rows: probabilities(model, rows)) if classify else model.predict
        predicted = [predict(rows), *rivals(train, test, seed)]
        result = report.predictions(model, rows).assign(row=test)
        result["squared"] = list(np.stack([squared_error(p, truth) for p in predicted], 1))
        misses = [classes[p.argmax(1)] != truth if classify else abs(p - truth) for p in predicted]
        result["miss"] = list(np.stack(misses, 1).astype(float))
        if not classify:
            lower, upper = np.stack([model.predict_interval(rows, level) for level in LEVELS]).T
            result["covered"] = list((lower <= truth[:, None]) & (truth[:, None] <= upper))
            result["width"] = list(upper - lower)

        # A column matters if shuffling it makes the errors grow. A wide table shuffles fewer rows.
        some = generator.permutation(len(test))[: max(20_000 // X.shape[1], 20)]
        growth = np.full(rows.shape, np.nan)
        for i in range(X.shape[1]):
            shuffled = rows.iloc[some].copy()
            shuffled.isetitem(i, rows.iloc[generator.permutation(some), i].array)
            growth[some, i] = squared_error(predict(shuffled), truth[some])
        result["growth"] = list(growth - squared_error(predicted[0], truth)[:, None])
    return result.to_dict("records")


order = np.random.default_rng(seed).permutation(len(y))
if classify:  # so that each fold gets its share of each class
    order = order[np.argsort(y[order], kind="stable")]
folds = np.argsort(order) % 5
units = pd.factorize(known[problem.groups])[0] if problem.groups else np.arange(len(y))
if problem.groups:
    folds = np.random.default_rng(seed).permutation(units.max() + 1)[units] % 5
count = run.size(quick=2, full=5 if len(X) <= 20_000 else 1)
results = pb.runs.sweep(on_fold, {"fold": range(count)}, seeds=[seed], name="held-out")
results = results.sort_values("row", ignore_index=True)
squared, miss, growth = (np.stack(results[name]) for name in ("squared", "miss", "growth"))
truth = y[results["row"]]

# %% tags=["hide-cell"]
# From the results to words. A difference counts if it exceeds twice its standard error.


def human(value, like=None):
    """Three digits of the value, or of `like`, with no exponent: 4,860 or 0.00123."""
    size = abs(value if like is None else like)
    decimals = 2 - int(np.floor(np.log10(size))) if 0 < size < np.inf else 0
    return f"{round(value, decimals) + 0:,.{max(decimals, 0)}f}"


def table(frame, title):
    """Your report shows each table in its place. The example keeps them for its last section."""
    if is_example:
        put_off.append((frame, title))
    else:
        report.table(frame, title=title)


def bars(name, labels, lengths, texts, axis_label):
    """The first bar is the one to compare the others with."""
    fig, ax = report.figure(height=0.9 + 0.3 * len(labels))
    colors = [report.COLORS["10%"]] + [report.COLORS["NN"]] * (len(labels) - 1)
    ax.bar_label(ax.barh(range(len(labels)), lengths, color=colors), texts, padding=3)
    short = [label[:36] + "…" * (len(label) > 36) for label in labels]
    ax.set_yticks(range(len(labels)), short, parse_math=False)
    ax.set(xlabel=axis_label, xticks=[], ylim=(len(labels) - 0.5, -0.5))
    ax.margins(x=0.15)
    report.glue_figure(name, fig)


def percent(share):
    return f"{share:.1%}" if 0 < min(share, 1 - share) < 0.05 else f"{share:.0%}"


def listed(words):
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def is_clear(differences):
    """The rows of a group rise and fall together, so they count as one."""
    differences = pd.Series(differences).groupby(units[results["row"]]).mean().dropna()
    return abs(differences.mean()) > 2 * stats.sem(differences)


def comparison(losses, rival):
    differences = losses[:, 0] - losses[:, rival]
    if not is_clear(differences):
        return "not clearly different from"
    return "better than" if differences.mean() < 0 else "worse than"


def judged(claimed, hits, too_bold, too_timid):
    """Whether something that was claimed with this probability came true as often."""
    low, high = stats.binomtest(int(hits.sum()), len(hits), claimed).proportion_ci()
    if not low <= claimed <= high and abs(hits.mean() - claimed) > min(0.02, (1 - claimed) / 2):
        return too_bold if hits.mean() < claimed else too_timid
    return "about right" if high - low < 0.25 else "too few rows to tell"


if classify:
    scores = {"right": [percent(share) for share in 1 - miss.mean(0)]}
    scores["Brier score"] = [f"{score:.3f}" for score in squared.mean(0)]
    losses, shown = miss, scores["right"]
    accuracy = f"The model names the right class for {shown[0]} of the rows that it has not seen."
else:
    errors = {"typical error": np.sqrt(squared.mean(0)), "median error": np.median(miss, 0)}
    scores = {name: [human(error) for error in column] for name, column in errors.items()}
    losses, shown = squared, scores["typical error"]
    accuracy = f"On rows that the model has not seen, its typical error is {shown[0]}."
against = [f"{comparison(losses, i)} {MODELS[i]} ({shown[i]})" for i in (3, 2, 1)]
accuracy += f" That is {against[0]}, {against[1]}, and {against[2]}."
if classify:
    against = [f"{comparison(squared, i)} those of {MODELS[i]}" for i in (2, 1)]
    accuracy += f" Its probabilities are {against[0]}, and {against[1]}."
if comparison(squared, 3) != "better than":
    accuracy = f"Do not rely on this model: it has not clearly beaten a constant guess. {accuracy}"
if run.profile == "quick":
    accuracy = f'This is a quick trial, with a barely trained model; use "full". {accuracy}'
findings = {"Accuracy": accuracy}

claims = {}  # the probability claimed, and for each row whether the claim came true
if classify:
    names = ["under 70%", "70% to 90%", "90% to 99%", "over 99%"]
    bands = np.digitize(results["confidence"], [0.7, 0.9, 0.99])
    for band in np.unique(bands):
        within = bands == band
        claims[names[band]] = results["confidence"][within].mean(), miss[within, 0] == 0
    faults = "too sure", "too modest"
else:
    for level, hits in zip(LEVELS, np.stack(results["covered"]).T, strict=True):
        claims[f"{level:.0%}"] = level, hits
    faults = "too narrow", "too wide"
verdicts = {name: judged(*claim, *faults) for name, claim in claims.items()}
held = {name: percent(hits.mean()) for name, (_, hits) in claims.items()}
sentences = []
for verdict in dict.fromkeys(verdicts.values()):
    names = [name for name in verdicts if verdicts[name] == verdict]
    if classify:
        facts = listed([f"{held[name]} of the time when it claims {name}" for name in names])
        sentences.append(f"It is right {facts}: {verdict}.")
    else:
        facts = f"The {listed(names)} intervals hold {listed([held[name] for name in names])}"
        sentences.append(f"{facts} of the true values: {verdict}.")
findings["Uncertainty"] = " ".join(sentences)

matters = pd.DataFrame({"growth": np.nanmean(growth, 0)}, problem.features)
matters["clear"] = [np.nanmean(column) > 0 and is_clear(column) for column in growth.T]
matters = matters.sort_values("growth", ascending=False, kind="stable")
leading = matters.index[matters["clear"] & (matters["growth"] > matters["growth"].max() / 10)]
sentence = f"The model relies most on {listed([f'“{name}”' for name in leading[:5]])}."
findings["What matters"] = sentence if len(leading) else "No single column clearly matters."

# %% [markdown]
# ## The verdict

# %% tags=["hide-input"]
items = [f"<li><p><b>{name}.</b> {html.escape(text)}</p></li>" for name, text in findings.items()]
display(
    {"text/html": f"<ul>{''.join(items)}</ul>", "text/plain": "\n".join(findings.values())},
    raw=True,
)

# %% [markdown] tags=["book-only"]
# The *typical error* is the root mean square error. An interval that is "too wide" errs on the safe side. The regressor's own
# calibration is only approximate, and this is what the report is for: it measures the result on rows that had no part in the fit.

# %% [markdown]
# This holds for new rows that are like yours. If your rows form a time series, the future is harder to
# predict, and this verdict is too kind. It is also too kind if they come in groups, such as several visits of one
# patient, unless you named the column of groups.
#
# ## What was read
#
# Check this before you believe the verdict. A column of the wrong kind, such as a postcode read as a
# number, spoils everything else. So does an input that gives the target away, such as the tax paid on
# the price that you want to predict. That is called *leakage*: the model passes every test below, and is
# useless on the day that you need it, because the input is not yet known.

# %% tags=["hide-input"]
for doubt in doubts:
    print(f"Warning: {doubt.message}")
roles = dict.fromkeys(problem.features, "input") | {target: "target"}
roles |= {problem.groups: "groups", problem.weights: "weights"}
columns = {
    "role": [roles.get(name, "ignored") for name in known],
    "kind": [{"O": "text", "M": "date"}.get(kind.kind, "number") for kind in known.dtypes],
    "distinct values": known.nunique().map("{:,}".format),
    "blank": known.isna().sum().map("{:,}".format),
}
columns = pd.DataFrame(columns, known.columns)
if is_example:
    for (role, kind), same in columns.groupby(["role", "kind"], sort=False):
        print(f"{role}, {kind}: {', '.join(same.index)}")
table(columns, "The columns of the rows with a target")

# %% [markdown]
# ## How accurate is it?
#
# A model always looks good on the rows that it learned from, so we test it on others. The
# rows that have a target, or their groups, are dealt at random into five parts, and a part is
# predicted by a model fitted on the other four. This is *cross-validation*, and its predictions are
# called *held-out*.
#
# A score means little until you know what a simpler method gets. So three *baselines* took the same test,
# untuned. A constant guess shows what you can do with no inputs at all. A linear model shows whether the
# problem is simple. Gradient boosting, which adds up many small decision trees, is often the one to beat on
# tables. A small lead may be luck in the choice of rows, so the verdict says "better" or "worse" only of a
# difference above twice its standard error.

# %% [markdown] tags=["book-only"]
# ```{admonition} The method: a paired comparison
# Some rows are hard for every model, so two models' scores rise and fall together with the rows that happen to be in
# the table. To remove that shared luck, compare them row by row. Let $d_i$ be our squared error on row $i$ minus the
# baseline's. Over $N$ rows the mean $\bar d$ has the standard error $\operatorname{std}(d) / \sqrt N$. If the models were
# equally good, $\bar d$ would lie within two standard errors of zero about 19 times in 20. That is only a guide, since
# the five models share training rows, and so the $d_i$ are not quite independent.
# ```
#
# Here are two imaginary models, of which one is a little better on every kind of row. Only the paired standard error is small enough to show it.

# %% tags=["book-only"]
rng = np.random.default_rng(0)
difficulty = rng.exponential(1, 200)  # which both models share
one, other = difficulty + rng.normal([[0.5], [0.6]], 0.15, (2, 200))

unpaired, paired = np.hypot(stats.sem(one), stats.sem(other)), stats.sem(other - one)
report.numbers(lead=(other - one).mean(), unpaired_error=unpaired, paired_error=paired)
assert 2 * paired < (other - one).mean() < 2 * unpaired

# %% tags=["hide-input"]
title = f"on {len(results):,} held-out rows, of {len(known):,}"
title = f"Scores {title}" if classify else f"Errors in the target's units, {title}"
table(pd.DataFrame(scores, MODELS), title)
measure, power = ("Brier score", 1) if classify else ("typical error", 0.5)
label = f"{measure} on held-out rows (lower is better)"
bars("own-errors", MODELS, squared.mean(0) ** power, scores[measure], label)

# %% [markdown]
# ```{glue:figure} own-errors
# :name: fig-own-errors
# :alt: Four horizontal bars: the held-out error of this model, of gradient boosting, of a linear model and of a constant guess.
#
# The model and its three baselines, on the same held-out rows.
# ```

# %% [markdown] tags=["regression"]
# The *typical error* is the root mean square error (RMSE), in the target's units. A few large misses count for much in it.
# So the table of errors also has the *median error*, which half of the predictions stay below.
#
# ## Can you trust the intervals?
#
# A 90% interval promises to hold the true value nine times in ten. One that holds it less often is
# too narrow, and will surprise you. One that holds it more often is safe, but says less than it could.
# So we count how often the held-out intervals kept their promise, which is called their *coverage*. Of two
# models that both keep it, the one with narrower intervals is the more useful.

# %% [markdown] tags=["classification", "remove-cell"]
# The *Brier score* judges the probabilities and not just the likeliest class. It is their squared
# error, from 0 (always sure and right) to 2 (always sure and wrong).
#
# ## Can you trust the probabilities?
#
# The model's *confidence* is the probability that it gives its answer. Of the answers given with 80%
# confidence, eight in ten should be right. If fewer are, the model is too sure of itself. So we
# group the held-out answers by their confidence, and count. A model that passes is called *calibrated*.

# %% [markdown] tags=["book-only"]
# ```{admonition} The method: is a miss more than chance?
# Even a perfect 90% interval will not hold exactly 90% of a finite sample. Each row is like a toss of a coin that lands
# heads nine times in ten, so over $N$ rows the coverage has the standard error $\sqrt{0.9 \times 0.1 / N}$. That is three
# percentage points for 100 rows, and one for 1,000. The report calls an interval too narrow or too wide only if such a
# coin would rarely miss by that much (a *binomial test*), and the miss is also large enough to matter: over two percentage points.
# ```

# %% tags=["hide-input"]
claimed = np.array([level for level, _ in claims.values()])
observed = np.array([hits.mean() for _, hits in claims.values()])
if classify:
    trust = {"rows": [f"{len(hits):,}" for _, hits in claims.values()]}
    trust |= {"mean confidence": map(percent, claimed), "right": map(percent, observed)}
else:
    widths = np.median(np.stack(results["width"]), 0)
    trust = {"true values held": map(percent, observed), "median width": map(human, widths)}
trust = pd.DataFrame({name: list(cells) for name, cells in trust.items()}, list(claims))
report.table(
    trust.assign(verdict=verdicts).rename_axis(columns="confidence" if classify else "interval"),
    title="What was claimed, and how often it came true on held-out rows",
)

fig, ax = report.figure(height=3.4)
color, grey = report.COLORS["10%"], report.COLORS["NN"]
if classify:
    right = miss[np.argsort(-results["confidence"], kind="stable"), 0] == 0
    kept = np.arange(1, len(right) + 1)
    start = len(kept) // 10  # before it, a single wrong answer would swing the curve
    ax.plot(100 * kept[start:] / len(kept), 100 * (right.cumsum() / kept)[start:], color=color)
    ax.set(xlabel="rows answered, surest first (%)", ylabel="right answers among them (%)")
else:
    some = results.assign(truth=truth).sample(min(len(results), 150), random_state=seed)
    ax.vlines(some["truth"], some["lower 90%"], some["upper 90%"], color=color, alpha=0.35)
    ax.plot(some["truth"], some["prediction"], "o", color=color, markersize=2.5)
    ax.axline((truth[0], truth[0]), slope=1, color=grey, linewidth=0.8)
    for axis, label in ((ax.xaxis, "true"), (ax.yaxis, "predicted")):
        axis.set_label_text(f"{label} {target}", parse_math=False)
        axis.set_major_formatter("{x:,.12g}")
report.glue_figure("own-data", fig)

# %% [markdown] tags=["regression"]
# ```{glue:figure} own-data
# :name: fig-own-data
# :alt: Held-out predictions with their intervals, plotted against the true values, beside a diagonal line.
#
# A sample of the held-out predictions, with their 90% intervals. A perfect prediction lies on the
# diagonal, and about nine bars in ten should cross it.
# ```

# %% [markdown] tags=["classification", "remove-cell"]
# ```{glue:figure} own-data
# :name: fig-own-classes
# :alt: The share of right answers, against the share of rows that are answered, surest first.
#
# What you gain by accepting only the surest answers, and checking the other rows yourself. The
# curve's right end is the accuracy on all held-out rows.
# ```

# %% [markdown]
# ## Which columns matter?
#
# To see how much the model relies on a column, we shuffle that column among the held-out rows and
# predict them again. The column keeps its usual values, but they no longer say anything about their rows.
# The more the error grows, the more the column mattered. This is its *permutation importance*.
#
# Use it as a check of common sense: if a column that should be irrelevant comes first, suspect leakage.
# It describes the model, and not cause and effect. And of two columns that say the same, each may seem to
# matter little, since the model can lean on the other.

# %% tags=["hide-input"]
before = squared[:, 0].mean()
after = (before + matters["growth"]).clip(lower=0)
errors = pd.concat([pd.Series({"(none)": before}), after.head(10)]) ** power
ranking = errors.map(human).to_frame(measure).rename_axis(columns="shuffled column")
ranking["clearly grows"] = ["", *matters["clear"].head(10).map({True: "yes", False: "no"})]
table(ranking, "Held-out error with one column shuffled (the higher, the more it matters)")
label = f"{measure} with that column shuffled"
bars("own-importance", errors.index, errors, ranking[measure], label)

# %% [markdown]
# ```{glue:figure} own-importance
# :name: fig-own-importance
# :alt: Horizontal bars: first the error with no column shuffled, and then the error with each column shuffled, largest first.
#
# The further a bar reaches beyond the first, the more the model relies on that column.
# ```

# %% [markdown]
# ## Predictions
#
# The saved model is fitted on all rows that have a target. `predictions.csv` holds its predictions
# for the other rows, and the held-out predictions from above. To predict another file with no new
# fit, run `pbnn predict model.safetensors FILE`.

# %% tags=["hide-input"]
with warnings.catch_warnings(record=True) as doubts:
    warnings.simplefilter("always", UserWarning)
    problem.fit(progress=True, random_state=seed, **settings).save(out / "model.safetensors")
for doubt in doubts:
    print(f"Warning: {doubt.message}")
model = pb.load(out / "model.safetensors")
names = report.predictions(model, X.head(1)).columns
held_out = results.reindex(columns=names).fillna({n: 0 for n in names if "probability" in n})
typed_known, typed_unknown = problem.as_typed
rows, answers = [typed_known.iloc[results["row"]]], [held_out.assign(source="held out")]
if len(problem.unknown):
    new = report.predictions(model, problem.unknown)
    rows.append(typed_unknown)
    answers.append(new.assign(source=new.index.get_level_values(0)))
    flagged = f"Unlike the training rows: {new['unfamiliar'].sum():,}."
    print(f"Rows with no target: {len(new):,}. {flagged}")
    first = new.head(10)
    if classify:
        preview = first[["prediction"]].assign(confidence=first["confidence"].map(percent))
    else:
        ends = first[["prediction", "lower 90%", "upper 90%"]]
        preview = ends.map(human, like=min(np.sqrt(before), ends.abs().median(axis=None)))
    if first["unfamiliar"].any():
        preview["unfamiliar, because"] = first["reason"]
    ignored = [name for name in known if name not in roles and name in problem.unknown]
    preview = pd.concat([problem.unknown[ignored].head(10).fillna(""), preview], axis=1)
    report.table(preview.set_axis(range(1, len(preview) + 1)), title="The first predictions")
report.write_predictions(pd.concat(rows), pd.concat(answers), out / "predictions.csv")

# %% [markdown] tags=["book-only"]
# ## Exercises
#
# **1.** A hospital's table has ten rows for each patient, and the report says that its 90% intervals
# are about right. Why might they fail for a new patient?
#
# ```{dropdown} Solution
# Rows were held out at random, so nearly every held-out row had rows of the same patient in training.
# The model can score well by recognising the patient, which is no help with a new one. Ask for the report
# with `GROUPS=patient`, and fit with `--groups patient`, so that whole patients are held out.
# ```
#
# **2.** Use the saved model on a new table, from Python.
#
# ````{dropdown} Solution
# ```python
# model = pb.load("reports/sales/model.safetensors")
# intervals = model.predict_interval(pb.datasets.read_table("january.csv"), coverage=0.9)
# ```
# Columns are matched by name, and those that the model does not use are left aside. Unlike
# `pbnn predict`, `read_table` sees only the new file, so it may need `text=` or `day_first=`.
# ````
#
# **3.** You can afford to measure one more of the rows with no target. Which should it be?
#
# ```{dropdown} Solution
# The one that the model is least sure about for want of data: the largest
# `model.predict_distribution(rows).epistemic_std`. A wide interval alone may be noise, which no
# measurement removes. To seek the largest target instead, draw one function with
# `.sample(1, noise=False)` and take the row where it peaks. That favours rows that are promising or uncertain, and is
# the *Thompson sampling* of {doc}`chapter 17 <../scores/17_bandits>`.
# ```
#
# **4.** Suppose that the concrete mixtures had been numbered in order of strength, and that you forgot to ignore that number.
# Add such a column, and train a `pb.PBNNRegressor` with it and without. Does the held-out error warn you?

# %% tags=["solution", "book-only"]
if is_example:
    mixes, strength = pb.datasets.load("concrete", as_frame=True)
    train, test = pb.datasets.standard_splits(len(mixes))[0]
    small = {"steps": run.size(quick=5, full=200), "hidden": (16,), "members": 3, "fraction": 0}
    found = {}
    for name, rows in {"honest": mixes, "leaky": mixes.assign(number=strength.rank())}.items():
        fitted = pb.PBNNRegressor(**small, random_state=seed)
        fitted.fit(rows.iloc[train], strength.iloc[train])
        found[name] = pb.metrics.rmse(fitted.predict_distribution(rows.iloc[test]), strength[test])
    report.numbers(**found)
    if run.gives_verdicts:
        assert found["leaky"] < found["honest"] / 4

# %% [markdown] tags=["solution", "book-only"]
# No: the error looks wonderful. The number gives the target away in the held-out rows too, so no test on this table can
# notice. Only you know that a new mixture would have no such number. The one clue is that `number` would lead every other
# column in importance.

# %% [markdown] tags=["book-only"]
# ## Further reading
#
# - {cite:t}`friedman2001` introduces gradient boosting, the strongest of the report's baselines.
# - {cite:t}`breiman2001` introduces permutation importance, for random forests.
# - {cite:t}`gneiting2007` explain which scores reward honest probabilities, and why.
# - The {ref}`benchmarks <table-rivals>` compare the regressor with other methods for tables.

# %% [markdown] tags=["appendix", "book-only"]
# ## Full results
#
# (table-options)=
# ### The commands' options
#
# | `pbnn` | `make report` | Meaning |
# |---|---|---|
# | `TABLE` | `DATA` | A CSV, TSV, whitespace-separated or xlsx file, of 200 MB at most. |
# | `--target` | `TARGET` | The column to predict. Rows where it is blank are not learned from; the report predicts them. |
# | `--ignore` | `IGNORE` | Columns, separated by commas, to hide from the model. Name your identifiers here, and anything that gives the target away. |
# | `--groups` | `GROUPS` | A column such as the patient, if its rows are alike and you will predict for new patients. It is not an input. A group is held out as a whole. |
# | `--weights` | | A column that says how much each row counts: 2 is the row given twice. It is not an input. |
# | `--task` | `TASK` | `classification`, if the target's numbers are class codes. A text target always is. |
# | `--out` | `OUT` | The file to write; for the report, the folder. It replaces earlier results, and no other file. A link or a pipe is written to. |
# | `--coverage` | | The level of the intervals that `pbnn predict` writes, such as 0.95. |
# | | `PREDICT` | A second file, whose rows get predictions too. |
# | `--seed`, `--device` | `SEED`, `DEVICE`, `JOBS` | As for `make book`. |
# | `--day-first`, `--decimal`, … | `DAY_FIRST`, `DECIMAL`, … | The options of {func}`~pbnn_core.datasets.read_table`. You need one only if a warning or an error names it. |
#
# A spreadsheet program drops the zeros of `007` when it opens a CSV file, and would run `=1+1`, so
# text of the second kind is written with an apostrophe in front. `pbnn predict --out new.xlsx` keeps
# both as they are. A CSV file is written with commas between its cells, and its new numbers have decimal points.
#
# (example-tables)=
# ### The example's other tables
#
# Your own report shows each of these in its section.

# %% tags=["hide-input"]
for frame, title in put_off:
    report.table(frame, title=title)

# %% [markdown]
# How this page was made:

# %% tags=["hide-cell", "nbval-ignore-output"]
scratch.cleanup()
report.provenance(run)
