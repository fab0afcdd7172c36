// A card for each column that is shown, with a plot for each panel.

const BAND_MEANINGS = {
  deviation: "A band is ± one standard deviation across the runs.",
  error: "A band is ± one standard error of that mean.",
  range: "A band goes from the lowest run to the highest.",
  runs: "Thin lines are single runs.",
};

/** Sentences on what the lines mean, for the page and for pictures. */
function curveCaption(groups) {
  const several = groups.some((group) => group.runs.length > 1);
  const filters = VARYING.filter((parameter) => excludedValues(parameter).size);
  return [
    several
      ? `A line is the mean of a group's runs. ${BAND_MEANINGS[view.band] ?? ""}`.trim()
      : "Each line is one run.",
    ...(view.smooth ? [`The smoothing window is ${view.smooth}% of the horizontal axis.`] : []),
    ...filters.map((parameter) => `Only ${shortened(`${parameter.name} = ${listed(keptValues(parameter), 6)}`, 160)}.`),
  ];
}

function showCurves(panels) {
  for (const plot of document.querySelectorAll("#curves .plot")) Plotly.purge(plot);
  $("#curves").replaceChildren();
  if (!runsIn(panels).length) return;
  const drawings = view.shown.map((column, place) => addCard(column, panels, place === 0));
  for (const drawing of drawings) drawing(); // once every card has its final width
}

/** Adds a column's card. Returns the function that draws its plots. */
function addCard(column, panels, first) {
  const runs = runsIn(panels);
  const raw = curvesOf(runs, view.axis, column);
  const ends = [...raw.values()].flatMap((curve) => [curve.x[0], curve.x.at(-1)]);
  const width = ((most(ends) - least(ends)) * view.smooth) / 100;
  const [name, against] = [columnLabel(column), columnLabel(view.axis)];

  const figures = panels.flatMap((panel) => {
    const groups = panel.groups
      .map((group) => ({ ...group, runs: group.runs.filter((run) => raw.has(run)) }))
      .filter((group) => group.runs.length);
    const curves = (group) => group.runs.map((run) => smoothed(raw.get(run), width));
    const traces = groups.flatMap((group) => curveTraces({ ...group, curves: curves(group) }, view.band, view.log));
    return groups.length
      ? [{ heading: panel.heading, groups, traces, plot: element("div", { className: "plot" }) }]
      : [];
  });

  const traces = figures.flatMap((figure) => figure.traces);
  const valuesOf = (some) => some.flatMap((trace) => trace.y).filter(Number.isFinite);
  const values = valuesOf(traces);
  const drawn = view.log ? values.filter((y) => y > 0).map(Math.log10) : values;
  const [means, solid] = ["mean", "whole"].map(
    (meta) => valuesOf(traces.filter((trace) => trace.meta === meta)).length,
  );
  const missing = runs.filter((run) => !raw.has(run)).map((run) => shortened(run.name, 40));
  const unsmoothed = view.smooth ? [...raw.values()].filter((curve) => !canSmooth(curve, width)).length : 0;
  const hints = [
    missing.length &&
      `${counted(missing.length, "run")} of ${runs.length} with no values against ${against}: ${listed(missing, 3)}.`,
    unsmoothed &&
      `Smoothing has no effect on ${counted(unsmoothed, "run")} of ${raw.size}: the window holds only one point.`,
    drawn.length < values.length && "Values of 0 or less are off the logarithmic scale.",
    solid < means && "A line is dotted where only some of its runs reach.",
  ].filter(Boolean);

  const cells = figures.map(({ heading, plot }) => element("div", {}, heading && element("h3", {}, heading), plot));
  $("#curves").append(
    element(
      "section",
      { className: first || figures.length > 1 ? "card wide" : "card" },
      element("h2", {}, name),
      element("p", { className: "hint" }, hints.join(" ")),
      element("div", { className: "panels" }, ...cells),
    ),
  );

  // Panels share their scales and their zoom, or they could not be compared by eye.
  const scale = (axis, numbers, room) => {
    const [low, high] = [least(numbers), most(numbers)];
    const shared = figures.length > 1 && low < high && [low - (high - low) * room, high + (high - low) * room];
    const range = view.zooms.find((zoom) => zoom.column === column && zoom.axis === axis)?.range ?? shared;
    return { exponentformat: "SI", minorloglabels: "complete", ...(range && { range: [...range] }) };
  };
  const drawPlots = () => {
    // With more than three ticks a decade, Plotly labels every digit, and the labels overlap.
    const decades = drawn.length ? most(drawn) - least(drawn) : 0;
    const nticks = view.log ? Math.min(8, Math.max(3, Math.floor(3 * decades))) : 0;
    for (const { heading, groups, traces, plot } of figures) {
      const title = { text: literal(shortened(against, 80)), standoff: 6, font: { size: 12 } };
      const layout = {
        xaxis: { type: "linear", title, ...scale("xaxis", ends, 0.01) },
        yaxis: { type: view.log ? "log" : "linear", nticks, ...scale("yaxis", drawn, 0.05) },
        hovermode: groups.length > 12 ? "closest" : "x unified",
        dragmode: plot.layout?.dragmode ?? "zoom",
      };
      draw(plot, traces, layout, {
        title: [`${name} against ${against}`, heading].filter(Boolean).join(", "),
        key: groups.map(({ label, colour, runs }) => [`${label} (${counted(runs.length, "run")})`, colour]),
        caption: [...curveCaption(groups), ...hints],
      });
    }
  };
  return () => {
    drawPlots();
    for (const { plot } of figures) {
      plot.on("plotly_relayout", (changes) => {
        if (keepZoom(column, plot, changes) && figures.length > 1) drawPlots();
      });
    }
  };
}

/** Puts the ranges that a drag or a reset has changed into the view. Returns whether there were any. */
function keepZoom(column, plot, changes) {
  const axes = ["xaxis", "yaxis"].filter((axis) => Object.keys(changes).some((key) => key.startsWith(axis)));
  if (!axes.length) return false;
  view.zooms = [
    ...view.zooms.filter((zoom) => zoom.column !== column || !axes.includes(zoom.axis)),
    ...axes
      .filter((axis) => !plot.layout[axis].autorange)
      .map((axis) => ({ column, axis, range: [...plot.layout[axis].range] })),
  ];
  writeAddress();
  return true;
}

/** One group's mean, which is dotted where some of its runs are missing, and its band or its runs. */
function curveTraces({ label, colour, curves }, band, logarithmic) {
  const points = across(curves, band);
  const column = (key) => points.map((point) => point[key]);
  const name = literal(shortened(label, 160));
  const quiet = { type: "scatter", mode: "lines", hoverinfo: "skip", name };
  const [x, whole] = [column("x"), (point) => point?.count === curves.length];
  const traces = [];
  if (curves.length > 1 && band in BANDS) {
    const floor = logarithmic ? least(curves.flatMap((curve) => curve.y).filter((y) => y > 0)) : -Infinity;
    const low = (point) => [point.x, logarithmic && point.low <= 0 ? floor : point.low];
    const pieces = [[]];
    for (const point of points) {
      if (point.count) pieces.at(-1).push(point);
      else pieces.push([]);
    }
    // Plotly closes a shape at each null.
    const around = (piece) => [
      [null, null],
      ...piece.map((point) => [point.x, point.high]),
      ...piece.map(low).reverse(),
    ];
    const corners = pieces.flatMap(around).slice(1);
    const outline = { x: corners.map(([at]) => at), y: corners.map(([, y]) => y) };
    const line = { width: 0, simplify: false };
    traces.push({ ...quiet, ...outline, meta: "band", line, fill: "toself", fillcolor: colour, opacity: 0.15 });
  }
  if (curves.length > 1 && band === "runs") {
    const line = { color: colour, width: 1 };
    const broken = (values, gaps) => values.flatMap((value, place) => (gaps.has(place) ? [null, value] : [value]));
    const own = curves.map(({ x, y, gaps }) => ({ x: broken(x, gaps), y: broken(y, gaps) }));
    traces.push(...own.map((curve) => ({ ...quiet, ...curve, meta: "run", line, opacity: 0.4 })));
  }
  const solid = points.map((point) => (whole(point) ? point.y : null));
  const few = solid.filter((y) => y !== null).length < 25;
  const alone = points.map((point, place) => point.count > 0 && !points[place - 1]?.count && !points[place + 1]?.count);
  const mode = few ? "lines+markers" : "lines";
  traces.push({
    ...quiet,
    x,
    y: column("y"),
    meta: "mean",
    line: { color: colour, width: 1.5, dash: "dot" },
    // A point between two gaps has no line to show it.
    ...(alone.includes(true) && {
      mode: "lines+markers",
      marker: { size: alone.map((is) => (is ? 5 : 0)), line: { width: 0 } },
    }),
    hoverinfo: "all",
    text: points.map(
      ({ y, count }) => `${count ? number(y) : ""}${curves.length > 1 ? ` (${count} of ${curves.length} runs)` : ""}`,
    ),
    hovertemplate: "%{text}",
  });
  traces.push({ ...quiet, x, y: solid, meta: "whole", mode, line: { color: colour, width: 2 }, marker: { size: 5 } });
  return traces;
}
