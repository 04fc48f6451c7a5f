// The front page's explorable. It draws the fits in explorable-data.js, and computes nothing.
(() => {
  const form = document.getElementById("explorable");
  const { x, fractions, sizes, steps, colors, functions } = EXPLORABLE;
  const WIDTH = 240, HEIGHT = 200, LEFT = 36, BOTTOM = 20;
  const FUNCTIONS = {
    f1: "line", f2: "parabola", f3: "rising wave", f4: "funnel", f5: "quickening wave", f6: "growing wave",
  };
  const POSTERIORS = { "mean-field": "the paper's", Laplace: "Laplace" };
  const VIEWS = { error: "error, close up", fit: "the whole fit" };

  const named = (values) => Object.fromEntries(values.map((value) => [value, value.toLocaleString("en")]));
  const choice = (label, name, options, first) => `<label>${label}<select name="${name}">${Object
    .entries(options)
    .map(([value, text]) => `<option value="${value}" ${value === first ? "selected" : ""}>${text}</option>`)
    .join("")}</select></label>`;

  // What a view subtracts from the curves and from the points, and the range that it shows.
  function scene(problem, view) {
    if (view === "error") {
      return { origin: problem.truth, ys: problem.noise, low: -3.5, high: 3.5 };
    }
    const ys = problem.points.map((point) => point[1]);
    const margin = 0.4 * (Math.max(...ys) - Math.min(...ys));
    return { origin: x.map(() => 0), ys, low: Math.min(...ys) - margin, high: Math.max(...ys) + margin };
  }

  function panel(title, note, problem, fit, color, { origin, ys, low, high }) {
    const across = (value) => ((value - x[0]) / (x.at(-1) - x[0])) * (WIDTH - LEFT);
    const up = (value) => ((high - value) / (high - low)) * (HEIGHT - BOTTOM);
    const path = (values) => values.map((value, i) => `${across(x[i])},${up(value - origin[i])}`);
    const [mean, lower, upper] = fit.band.map(path);
    const step = [1, 2, 5, 10, 20, 50, 100].find((size) => (high - low) / size < 6);
    const ticks = [];
    for (let y = Math.ceil((low + step / 4) / step) * step; y < high - step / 4; y += step) {
      ticks.push(y);
    }
    return `<div><strong>${title}</strong>
      <svg viewBox="0 0 ${WIDTH} ${HEIGHT}" role="img"
        aria-label="${title}: its mean and 90% band, with the data and the true function">
        <svg x="${LEFT}" width="${WIDTH - LEFT}" height="${HEIGHT - BOTTOM}">
          <rect width="100%" height="100%" fill="#fff" stroke="#999"/>
          <polygon points="${[...lower, ...upper.reverse()]}" fill="${color}" opacity="0.35"/>
          <polyline points="${path(problem.truth)}" fill="none" stroke="#000" stroke-width="0.6"/>
          <polyline points="${mean}" fill="none" stroke="${color}" stroke-width="1.2"/>
          ${problem.points
            .map(([at], i) => `<circle cx="${across(at)}" cy="${up(ys[i])}" r="1.3" fill="#333"/>`)
            .join("")}
        </svg>
        ${ticks.map((y) => `<text x="${LEFT - 4}" y="${up(y) + 4}" text-anchor="end">${y}</text>`).join("")}
        ${[-15, 0, 15]
          .map((at) => `<text x="${LEFT + across(at)}" y="${HEIGHT - 5}" text-anchor="middle">${at}</text>`)
          .join("")}
      </svg>${note}</div>`;
  }

  // The share of the inputs among the data at which a band holds the true function.
  function holds(problem, { band: [, lower, upper] }) {
    const inside = problem.truth
      .map((truth, i) => lower[i] <= truth && truth <= upper[i])
      .filter((_, i) => Math.abs(x[i]) <= 15);
    return `${Math.round((100 * inside.filter(Boolean).length) / inside.length)}%`;
  }

  function draw() {
    const { target, posterior, fraction, size, training, view } = Object.fromEntries(new FormData(form));
    const problem = functions[target], shown = scene(problem, view);
    const chosen = problem.fits[`${posterior} ${fraction} ${size} ${training}`];
    const plain = problem.fits[`plain ${size} ${training}`];
    const show = (title, fit, color) =>
      panel(title, `holds the truth at ${holds(problem, fit)}`, problem, fit, color, shown);
    form.querySelector(".panels").innerHTML =
      show("Your choice", chosen, colors[posterior]) +
      show("The exact posterior", problem.fits.HMC, colors.HMC) +
      show("Ordinary networks", plain, colors.plain);
    form.querySelector("output").textContent =
      `Distance from the exact posterior among the data (lower is better): ` +
      `${chosen.distance.toFixed(2)} for your choice, and ${plain.distance.toFixed(2)} for ordinary networks.` +
      (problem.rHat < 1.05 ? "" : " On this function the sampler's chains do not quite agree " +
        `(R-hat is ${problem.rHat.toFixed(2)}, and 1 is perfect), so “exact” is only approximate.`);
  }

  form.innerHTML =
    `<div class="choices">` +
    choice("Training steps", "training", named(steps), String(steps.at(-1))) +
    choice("Posterior", "posterior", POSTERIORS, "mean-field") +
    choice("Bayesian weights", "fraction", named(fractions), "10%") +
    choice("Networks", "size", named(sizes), "10") +
    choice("True function", "target", FUNCTIONS, "f2") +
    choice("View", "view", VIEWS, "error") +
    `</div><div class="view"><div class="panels"></div><output aria-live="polite"></output></div>`;
  form.addEventListener("change", draw);
  form.addEventListener("submit", (event) => event.preventDefault());
  // After Back, a browser restores the controls and sends no change event.
  window.addEventListener("pageshow", () => setTimeout(draw));
  draw();
  form.hidden = false;
  document.getElementById("explorable-fallback").style.display = "none";
})();
