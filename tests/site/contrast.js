// The formulas, tables, outputs and badges whose text is too like its background, in a theme.
(theme) => {
  document.documentElement.dataset.theme = theme;
  const channels = (color) => color.match(/[\d.]+/g).map(Number);
  const luminance = (color) => channels(color).slice(0, 3)
    .map((value) => value / 255)
    .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4))
    .reduce((sum, value, i) => sum + value * [0.2126, 0.7152, 0.0722][i], 0);
  const behind = (element) => {
    const color = getComputedStyle(element).backgroundColor;
    return (channels(color)[3] ?? 1) > 0.5 || !element.parentElement ? color : behind(element.parentElement);
  };
  const parts = "mjx-container, th, td, .table-title, .output pre, .caption-text, .sd-badge, select";
  return [...document.querySelectorAll(`article :is(${parts})`)]
    .filter((element) => {
      const pair = [getComputedStyle(element).color, behind(element)].map(luminance);
      return (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05) < 4.5; // WCAG's least
    })
    .map((element) => `too faint in the ${theme} theme: ${element.textContent.trim().slice(0, 70)}`);
}
