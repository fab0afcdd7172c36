// The cards of bars: where the time went, and how full the padding is.

const PART_COLOURS = new Map([
  ["environments", "#27496d"],
  ["policy", "#4f86b8"],
  ["waiting", "#e9b44c"],
  ["learning", "#6fb9a4"],
  ["other", "#cdd3de"],
]);
const MORE_PART_COLOURS = ["#9b7fb8", "#c98a7d", "#8a9a5b", "#7c8699"];

/** Sizes a card, and returns the function that draws its bars. */
function addBars(card, rows, figureOf, hint, otherwise) {
  const plot = card.querySelector(".plot");
  card.querySelector(".hint").textContent = rows.length ? hint : otherwise;
  plot.hidden = !rows.length;
  card.classList.toggle(
    "wide",
    rows.some((row) => row.label.length > 34),
  );
  Plotly.purge(plot);
  plot.style.height = `${34 + 28 * rows.length}px`;
  const { data, remarks, barmode, key } = figureOf(rows);
  card
    .querySelector(".key")
    .replaceChildren(...(rows.length ? key : []).map(([name, ...look]) => element("span", {}, swatch(...look), name)));
  const labels = rows.map((row) => row.label);
  const picture = { title: card.querySelector("h2").textContent, key, caption: [hint], labels };
  return () => rows.length && draw(plot, data, barLayout(plot, labels, remarks, barmode), picture);
}

function addTimes(panels) {
  const labelled = ({ heading, groups }) =>
    groups.map(({ label, runs }) => ({
      label: [heading, label === ALL_RUNS && heading ? "" : label].filter(Boolean).join(", "),
      runs,
    }));
  const rows = panels.flatMap(labelled).flatMap(({ label, runs }) => {
    const timed = runs.filter((run) => sum(run.times.map(([, seconds]) => seconds)) > 0);
    const parts = [
      ...gather(
        timed.flatMap((run) => run.times),
        ([part]) => part,
      ),
    ];
    const seconds = new Map(parts.map(([part, found]) => [part, sum(found.map(([, s]) => s)) / timed.length]));
    return timed.length ? [{ label, seconds }] : [];
  });
  return addBars(
    $("#time"),
    rows,
    timesFigure,
    "Shares of a run's time, and its mean total.",
    "These runs logged no times.",
  );
}

function addFills(runs) {
  const byField = gather(
    runs.flatMap((run) => run.fills),
    (fill) => JSON.stringify([fill.field, fill.limit]),
  );
  const rows = [...byField.values()].map((fills) => ({
    label: fills[0].field,
    limit: fills[0].limit,
    share: fills[0].limit ? mean(fills.map((fill) => fill.share)) : null,
    mean: fills[0].limit ? null : mean(fills.map((fill) => fill.mean)),
    longest: most(fills.map((fill) => fill.longest)),
    crops: sum(fills.map((fill) => fill.crops)),
  }));
  let hint = "Each field's use of its memory, and its longest against its maximum.";
  if (rows.some((row) => !row.limit))
    hint += " One with no maximum has no padding, and shows its mean against its longest.";
  return addBars($("#fill"), rows, fillsFigure, hint, "These runs logged no field of varying size.");
}

/** Rows are placed by number, since Plotly would merge equal labels and read some as dates. */
function barLayout(plot, labels, remarks, barmode) {
  const rigid = { fixedrange: true, zeroline: false };
  const right = 14 + LETTER * most(remarks.map((text) => text.length));
  const ticktext = labels.map((label) =>
    literal(shortened(label, Math.max((0.55 * (plot.clientWidth - right)) / LETTER, 8))),
  );
  return {
    barmode,
    hovermode: "closest",
    margin: { l: 8, r: right, t: 4, b: 26 },
    xaxis: { ...rigid, range: [0, 1.02], tickformat: ".0%" },
    yaxis: { ...rigid, tickvals: [...labels.keys()], ticktext, range: [labels.length - 0.5, -0.5], showgrid: false },
    annotations: remarks.map((text, y) => ({
      text,
      y,
      x: 1,
      xref: "paper",
      xanchor: "left",
      xshift: 4,
      showarrow: false,
    })),
  };
}
const LETTER = 6.5; // pixels, roughly
const BAR = {
  type: "bar",
  orientation: "h",
  width: 0.66,
  hovertemplate: "%{hovertext}",
  textposition: "inside",
  textangle: 0,
};

/** `rows` are {label, seconds}, where seconds is a Map by part. */
function timesFigure(rows) {
  const found = new Set(rows.flatMap((row) => [...row.seconds.keys()]));
  const extra = [...found].filter((part) => !PART_COLOURS.has(part));
  const parts = [...[...PART_COLOURS.keys()].slice(0, -1), ...extra, "other"].filter((part) => found.has(part));
  const totals = rows.map((row) => sum([...row.seconds.values()]));
  const data = parts.map((part) => {
    const seconds = rows.map((row) => row.seconds.get(part) ?? 0);
    const x = seconds.map((s, row) => s / totals[row]);
    const color = PART_COLOURS.get(part) ?? MORE_PART_COLOURS[extra.indexOf(part) % MORE_PART_COLOURS.length];
    return {
      ...BAR,
      name: literal(shortened(part, 40)),
      x,
      y: [...rows.keys()],
      marker: { color },
      text: x.map((share) => (share >= 0.1 ? `${Math.round(100 * share)}%` : "")),
      insidetextanchor: "middle",
      hovertext: seconds.map((s, row) => `${duration(s)}, ${number(100 * x[row], 3)}%<br>${literal(rows[row].label)}`),
    };
  });
  return {
    data,
    remarks: totals.map(duration),
    barmode: "stack",
    key: parts.map((part, place) => [part, data[place].marker.color]),
  };
}

/** `rows` are {label, share, longest, limit, crops}, or with no maximum {label, mean, longest}. */
function fillsFigure(rows) {
  const y = [...rows.keys()];
  const texts = rows.map((row) =>
    row.limit
      ? `${number(row.longest)} of ${number(row.limit)}${row.crops ? `, ${number(row.crops)} cropped` : ""}`
      : `mean ${number(row.mean, 3)}, longest ${number(row.longest)}`,
  );
  const data = [
    {
      ...BAR,
      name: "padding",
      x: rows.map((row) => (row.limit ? 1 : null)),
      y,
      marker: { color: "#e9ecf3" },
      hoverinfo: "skip",
      hovertemplate: null,
    },
    {
      ...BAR,
      name: "real values",
      x: rows.map((row) => row.share),
      y,
      marker: { color: "#4f86b8" },
      hovertext: rows.map((row) => `${number(100 * row.share, 3)}%`),
      text: rows.map((row) => (row.share >= 0.1 ? `${Math.round(100 * row.share)}%` : "")),
      insidetextanchor: "start",
      insidetextfont: { color: "#fff" },
    },
    {
      ...BAR,
      name: "mean length",
      x: rows.map((row) => (row.limit ? null : row.mean / (row.longest || 1))),
      y,
      marker: { color: "#6fb9a4" },
      hovertext: texts,
    },
    {
      type: "scatter",
      mode: "markers",
      name: "longest",
      x: rows.map((row) => (row.limit ? row.longest / row.limit : 1)),
      y,
      marker: { symbol: "diamond", size: 10, color: rows.map((row) => (row.crops ? "#d13d33" : "#27496d")) },
      hovertext: texts,
      hovertemplate: "%{hovertext}",
      cliponaxis: false,
    },
  ];
  const key = [
    ...(rows.some((row) => row.limit)
      ? [
          ["real values", "#4f86b8"],
          ["padding", "#e9ecf3"],
        ]
      : []),
    ...(rows.some((row) => !row.limit) ? [["mean length", "#6fb9a4"]] : []),
    ["longest", "#27496d", "diamond"],
  ];
  return { data, remarks: texts, barmode: "overlay", key };
}
