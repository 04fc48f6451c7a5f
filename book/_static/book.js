document.addEventListener("DOMContentLoaded", () => {
  // A figure opens at full size, which a phone needs.
  for (const image of document.querySelectorAll("article img:not(a img)")) {
    const link = Object.assign(document.createElement("a"), {
      href: image.src,
      title: "Open at full size",
    });
    image.replaceWith(link);
    link.append(image);
  }

  // A phone shows no scroll bar, so a hint stands above each formula or table that needs one.
  const hints = new Map();
  const observer = new ResizeObserver(() => {
    for (const [block, hint] of hints) {
      const parts = [block, ...block.querySelectorAll("mjx-container[display], table")];
      hint.hidden = !parts.some((part) => part.scrollWidth > part.clientWidth + 1);
    }
  });
  const blocks = "div.math, table.dataframe, .pst-scrollable-table-container";
  for (const block of document.querySelectorAll(`article :is(${blocks})`)) {
    hints.set(block, Object.assign(document.createElement("div"), { className: "scroll-hint" }));
    block.before(hints.get(block));
    observer.observe(block);
  }

  // The search's excerpts are plain text, in which a formula would be its TeX.
  if (typeof Search !== "undefined") {
    const { htmlToText } = Search;
    Search.htmlToText = (html, anchor) => {
      const page = new DOMParser().parseFromString(html, "text/html");
      for (const formula of page.querySelectorAll(".math")) formula.textContent = "[formula]";
      for (const code of page.querySelectorAll(".cell_input, summary")) code.remove();
      return htmlToText(page.documentElement.outerHTML, anchor);
    };
  }

  // On a narrow screen the page's contents are a drawer, which would hide the chosen section.
  document.addEventListener("click", (event) => {
    if (event.target.closest("a[href^='#']")) event.target.closest("dialog")?.close();
  });
});
