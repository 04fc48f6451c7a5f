// What a reader cannot see on the open page, at the window's present width.
async () => {
  const all = (selector) => [...document.querySelectorAll(`article :is(${selector})`)];
  const box = (element) => element.getBoundingClientRect();
  const say = (fault, element) => `${fault}: ${element.textContent.trim().slice(0, 70)}`;
  const scrollers = (element) => [element, element.parentElement].filter(
    (each) => each.scrollWidth > each.clientWidth + 1 && getComputedStyle(each).overflowX !== "visible",
  );
  for (const fold of all("details")) fold.open = true;
  for (const _ of [1, 2]) await new Promise(requestAnimationFrame); // for the scroll hints
  const faults = [], right = box(document.querySelector("article")).right;

  if (innerWidth >= 1280) {
    for (const element of all("table, pre, div.math, mjx-container[display]")) {
      if (scrollers(element).length || box(element).right > right + 1) {
        faults.push(say(`out of view (${element.closest("[id]").id})`, element));
      }
    }
    return faults;
  }

  if (document.documentElement.scrollWidth > innerWidth) faults.push("wider than a phone");
  for (const block of all("div.math, table")) {
    const parts = [block, ...block.querySelectorAll("mjx-container, mjx-math")];
    const hint = (block.closest(".pst-scrollable-table-container") ?? block).previousElementSibling;
    const hinted = hint?.matches(".scroll-hint") && hint.checkVisibility();
    const scrolls = parts.some((part) => scrollers(part).length);
    if (scrolls ? !hinted : parts.some((part) => box(part).right > innerWidth || box(part).left < 0)) {
      faults.push(say("cut off with no sign", block));
    }
  }
  for (const table of all("table")) {
    for (const scroller of scrollers(table)) scroller.scrollLeft = scroller.scrollWidth;
    if (box(table.rows[table.rows.length - 1].cells[0]).left < 0) {
      faults.push(say("row names scroll away", table));
    }
    if (scrollers(table).length) {
      if (table.querySelector("tbody th[rowspan]")) faults.push(say("row names overprint", table));
      if (box(table.rows[table.rows.length - 1].cells[0]).width > 0.55 * innerWidth) {
        faults.push(say("row names hide the numbers", table));
      }
      if (box(table.parentElement).width < 0.8 * innerWidth) faults.push(say("a narrow table", table));
    }
  }
  for (const title of all(".table-title, .output.stream pre")) {
    if (scrollers(title).length || box(title).right > innerWidth) faults.push(say("a cut title", title));
  }
  for (const image of all("img")) {
    if (image.closest("a")?.href !== image.src) faults.push(`a figure that cannot be opened: ${image.alt}`);
  }
  for (const name of all("code:not(pre code), th:not(:has(.math))")) {
    const range = document.createRange();
    range.selectNodeContents(name);
    const tops = [...range.getClientRects()].map((line) => line.top);
    const broken = Math.max(...tops) - Math.min(...tops) > 10;
    if (broken && /^\w{1,20}$/.test(name.textContent)) faults.push(say("a name broken mid-word", name));
  }
  return faults;
}
