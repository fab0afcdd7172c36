// Draws the whole page from the view: at the start, after each change, and for printing.

function change(settings, redraw = showPage) {
  Object.assign(view, settings);
  $("#address").hidden = true;
  keepingPlace(redraw);
  writeAddress();
}

/** Keeps the focus and the scrolling while buttons and plots are replaced. A removed button's neighbour gets its
 *  focus. */
function keepingPlace(redraw) {
  const holder = document.activeElement.closest("#shown, #legend, #differ");
  const buttons = () => [...(holder?.querySelectorAll("button") ?? [])];
  const [place, scrolled] = [buttons().indexOf(document.activeElement), scrollY];
  redraw();
  if (place >= 0) (buttons()[place] ?? buttons().at(-1) ?? $("#add")).focus({ preventScroll: true });
  scrollTo(scrollX, scrolled);
}

function whyEmpty(groups, runs) {
  if (!groups.length) return "No run passes the filters. Turn a value back on, or reset the view.";
  if (!runs.length) return "Every group is hidden. Click one in the legend to show it.";
  return view.shown.length ? "" : "No column is shown. Add one under Curves.";
}

function showPage() {
  const { groups } = groupRuns();
  const panels = panelsOf(groups);
  const [runs, lines] = [runsIn(panels), panels.flatMap((panel) => panel.groups)];

  const thinned = RUNS.some((run) => run.rows > DATA.points)
    ? `; long logs are averaged down to ${counted(DATA.points, "point")}`
    : "";
  const share = runs.length < RUNS.length ? `${runs.length} of ` : "";
  $("#count").textContent = `${share}${counted(RUNS.length, "run")} in ${counted(lines.length, "group")}${thinned}`;
  $("#empty").textContent = whyEmpty(groups, runs);
  $("#caption").textContent = $("#empty").textContent ? "" : curveCaption(lines).join(" ");
  $(".pair").hidden = $("#tables").hidden = !runs.length;
  showControls();
  showLegend(groups);
  showCurves(panels);
  for (const drawing of [addTimes(panels), addFills(runs)]) drawing();
  showTables();
}

function showAddress() {
  const unfit = readAddress();
  $("#address").hidden = !unfit.length;
  $("#address").textContent = `Part of this address does not fit this report, and was ignored: ${unfit.join(", ")}.`;
  showPage();
}

/** Plotly draws at a fixed size, so the page takes the paper's width and is drawn again before the browser prints
 *  it. */
function setPrinting(on) {
  document.body.classList.toggle("printing", on);
  if (on) $("#notes").open = true;
  showPage();
}

const narrow = matchMedia("screen and (max-width: 820px)");
narrow.onchange = () => ($("#controls").open = !narrow.matches);
narrow.onchange();
document.title = $("#title").textContent = DATA.title || "Runs";
$("#notes").hidden = !DATA.notes.length;
$("#notes").open = DATA.notes.length <= 3 && !narrow.matches;
$("#notes summary").textContent = `${counted(DATA.notes.length, "note")} on the logs`;
$("#notes ul").append(...DATA.notes.map((note) => element("li", {}, note)));
addEventListener("hashchange", showAddress);
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
connectControls();
showAddress();
