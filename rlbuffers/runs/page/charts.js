// Plotly figures. Plotly reads a subset of HTML in every label, and %{...} in those that it shows on hovering,
// so each name from a run goes through `literal`.

const COLOURS = ["#2f62d9", "#e8710a", "#13966b", "#c93a86", "#7a52cc", "#0e9cb8", "#b08900", "#d13d33", "#5f7f1e", "#6b7487"];
const PART_COLOURS = new Map([
  ["environments", "#27496d"], ["policy", "#4f86b8"], ["waiting", "#e9b44c"], ["learning", "#6fb9a4"], ["other", "#cdd3de"],
]);
const MORE_PART_COLOURS = ["#9b7fb8", "#c98a7d", "#8a9a5b", "#7c8699"];

const literal = (text) => text.replace(/[&<>$%]/g, (character) => `&#${character.charCodeAt(0)};`);
const shortened = (text, room) =>
  [...text].length > room ? `${[...text].slice(0, room / 2 - 1).join("")}…${[...text].slice(-room / 2).join("")}` : text;
const colourOf = (place) => COLOURS[place] ?? `hsl(${(place * 137.5) % 360}, 55%, ${38 + (place % 3) * 7}%)`;
const number = (value, digits = 4) =>
  value !== 0 && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e15)
    ? value.toExponential(2)
    : value.toLocaleString("en", Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
const duration = (s) => (s < 120 ? `${number(s, 3)} s` : s < 7200 ? `${number(s / 60, 3)} min` : `${number(s / 3600, 3)} h`);

function draw(plot, data, layout, title) {
  const axis = { gridcolor: "#edf0f5", zerolinecolor: "#d5dae5", linecolor: "#d5dae5", automargin: true, ticklabelstandoff: 5 };
  layout = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#5d677c" },
    margin: { l: 8, r: 12, t: 14, b: 8 },
    hoverlabel: { bgcolor: "#fff", bordercolor: "#ccd2df", font: { color: "#1c2333" }, namelength: -1 },
    showlegend: false,
    ...layout,
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  };
  // The page's own legend and headings are outside the figure, so a picture gets Plotly's.
  const save = () => {
    const dressed = { ...plot.layout, showlegend: true, title: { text: literal(title) }, margin: { t: 60, r: plot.layout.margin.r } };
    Plotly.downloadImage({ data, layout: dressed }, { format: "png", width: 1100, height: 600, scale: 2, filename: "chart" });
  };
  const picture = { name: "picture", title: "Save as a picture", icon: Plotly.Icons.camera, click: save };
  const buttons = layout.xaxis.fixedrange ? [picture] : [picture, "zoom2d", "pan2d", "resetScale2d"];
  return Plotly.react(plot, data, layout, { responsive: true, displaylogo: false, modeBarButtons: [buttons] });
}

/** One group's mean, which is dotted where some of its runs are missing, and its band or its runs. */
function curveTraces({ label, colour, curves }, band, logarithmic) {
  const points = across(curves, band);
  const column = (key) => points.map((point) => point[key]);
  const name = literal(shortened(label, 80));
  const quiet = { type: "scatter", mode: "lines", hoverinfo: "skip", showlegend: false, name };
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
    const around = (piece) => [[null, null], ...piece.map((point) => [point.x, point.high]), ...piece.map(low).reverse()];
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
    ...quiet, x, y: column("y"), meta: "mean", line: { color: colour, width: 1.5, dash: "dot" },
    // A point between two gaps has no line to show it.
    ...(alone.includes(true) && { mode: "lines+markers", marker: { size: alone.map((is) => (is ? 5 : 0)), line: { width: 0 } } }),
    hoverinfo: "all",
    text: points.map(({ y, count }) => `${count ? number(y) : ""}${curves.length > 1 ? ` (${count} of ${curves.length} runs)` : ""}`),
    hovertemplate: "%{text}",
  });
  traces.push({ ...quiet, x, y: solid, meta: "whole", mode, showlegend: true, line: { color: colour, width: 2 }, marker: { size: 5 } });
  return traces;
}

/** Rows are placed by number, since Plotly would merge equal labels and read some as dates. */
function barLayout(plot, labels, remarks, barmode) {
  const rigid = { fixedrange: true, zeroline: false };
  const right = 14 + LETTER * most(remarks.map((text) => text.length));
  const ticktext = labels.map((label) => literal(shortened(label, Math.max((0.55 * (plot.clientWidth - right)) / LETTER, 8))));
  return {
    barmode, hovermode: "closest", margin: { l: 8, r: right, t: 4, b: 26 },
    xaxis: { ...rigid, range: [0, 1.02], tickformat: ".0%" },
    yaxis: { ...rigid, tickvals: [...labels.keys()], ticktext, range: [labels.length - 0.5, -0.5], showgrid: false },
    annotations: remarks.map((text, y) => ({ text, y, x: 1, xref: "paper", xanchor: "left", xshift: 4, showarrow: false })),
  };
}
const LETTER = 6.5; // pixels, roughly
const BAR = { type: "bar", orientation: "h", width: 0.66, hovertemplate: "%{hovertext}", textposition: "inside", textangle: 0 };

/** `rows` are {label, seconds}, where seconds is a Map by part. Returns the key, as [name, colour] pairs. */
function drawTimes(plot, rows) {
  const found = new Set(rows.flatMap((row) => [...row.seconds.keys()]));
  const extra = [...found].filter((part) => !PART_COLOURS.has(part));
  const parts = [...[...PART_COLOURS.keys()].slice(0, -1), ...extra, "other"].filter((part) => found.has(part));
  const totals = rows.map((row) => sum([...row.seconds.values()]));
  const data = parts.map((part) => {
    const seconds = rows.map((row) => row.seconds.get(part) ?? 0);
    const x = seconds.map((s, row) => s / totals[row]);
    const color = PART_COLOURS.get(part) ?? MORE_PART_COLOURS[extra.indexOf(part) % MORE_PART_COLOURS.length];
    return {
      ...BAR, name: literal(shortened(part, 40)), x, y: [...rows.keys()], marker: { color },
      text: x.map((share) => (share >= 0.1 ? `${Math.round(100 * share)}%` : "")), insidetextanchor: "middle",
      hovertext: seconds.map((s, row) => `${duration(s)}, ${number(100 * x[row], 3)}%<br>${literal(rows[row].label)}`),
    };
  });
  draw(plot, data, barLayout(plot, rows.map((row) => row.label), totals.map(duration), "stack"), "Where the time went");
  return parts.map((part, place) => [part, data[place].marker.color]);
}

/** `rows` are {label, share, longest, limit, crops}, or with no maximum {label, mean, longest}. Returns the key. */
function drawFills(plot, rows) {
  const y = [...rows.keys()];
  const texts = rows.map((row) =>
    row.limit
      ? `${number(row.longest)} of ${number(row.limit)}${row.crops ? `, ${number(row.crops)} cropped` : ""}`
      : `mean ${number(row.mean, 3)}, longest ${number(row.longest)}`,
  );
  const data = [
    { ...BAR, name: "padding", x: rows.map((row) => (row.limit ? 1 : null)), y, marker: { color: "#e9ecf3" }, hoverinfo: "skip", hovertemplate: null },
    {
      ...BAR, name: "real values", x: rows.map((row) => row.share), y, marker: { color: "#4f86b8" },
      hovertext: rows.map((row) => `${number(100 * row.share, 3)}%`),
      text: rows.map((row) => (row.share >= 0.1 ? `${Math.round(100 * row.share)}%` : "")), insidetextanchor: "start",
      insidetextfont: { color: "#fff" },
    },
    {
      ...BAR, name: "mean length", x: rows.map((row) => (row.limit ? null : row.mean / (row.longest || 1))), y,
      marker: { color: "#6fb9a4" }, hovertext: texts,
    },
    {
      type: "scatter", mode: "markers", name: "longest", x: rows.map((row) => (row.limit ? row.longest / row.limit : 1)), y,
      marker: { symbol: "diamond", size: 10, color: rows.map((row) => (row.crops ? "#d13d33" : "#27496d")) },
      hovertext: texts, hovertemplate: "%{hovertext}", cliponaxis: false,
    },
  ];
  draw(plot, data, barLayout(plot, rows.map((row) => row.label), texts, "overlay"), "How full the padding is");
  return [
    ...(rows.some((row) => row.limit) ? [["real values", "#4f86b8"], ["padding", "#e9ecf3"]] : []),
    ...(rows.some((row) => !row.limit) ? [["mean length", "#6fb9a4"]] : []),
    ["longest", "#27496d", "diamond"],
  ];
}
