// The view: all that the reader has chosen. Controls and plots are drawn from it, and the address's fragment keeps it.
// It is plain JSON that holds names, not indexes, so an address still fits when the report is made again with more
// runs.

const DEFAULT_VIEW = {
  shown: DATA.first,
  axis: DATA.axes[0] ?? ROW,
  band: "deviation",
  smooth: 0, // percent of the horizontal axis
  split: null,
  log: false,
  grouping: VARYING.filter((parameter) => parameter.groups).map((parameter) => parameter.name),
  excluded: [], // {parameter, value}
  muted: [], // a run's name for each hidden group
  zooms: [], // {column, axis, range}, where axis is "xaxis" or "yaxis"
  at: null, // where the table compares, if not at its own choice
  sort: null, // {by, descending}, where `by` is a heading of the table
};
const view = structuredClone(DEFAULT_VIEW);

/** Whether a value from an address fits this report. For a list, whether a member does. */
const FITS = {
  shown: (name) => DATA.columns.includes(name),
  axis: (name) => name === ROW || DATA.columns.includes(name),
  band: (name) => [...$("#band").options].some((option) => option.value === name),
  smooth: (percent) => Number.isInteger(percent) && percent >= 0 && percent <= $("#smooth").max,
  split: parameterNamed,
  log: (on) => typeof on === "boolean",
  grouping: parameterNamed,
  excluded: (filter) => parameterNamed(filter?.parameter)?.values.includes(filter.value),
  muted: (name) => RUNS.some((run) => run.name === name),
  zooms: (zoom) =>
    FITS.shown(zoom?.column) &&
    ["xaxis", "yaxis"].includes(zoom.axis) &&
    Array.isArray(zoom.range) &&
    zoom.range.length === 2 &&
    zoom.range.every(Number.isFinite),
  at: Number.isFinite,
  sort: (sort) => typeof sort?.by === "string",
};

const equal = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const toggled = (list, item) =>
  list.some((other) => equal(other, item)) ? list.filter((other) => !equal(other, item)) : [...list, item];

/** Writes what differs from the default. The entry in the history is replaced, so Back leaves the page. */
function writeAddress() {
  const changed = Object.keys(view).filter((key) => !equal(view[key], DEFAULT_VIEW[key]));
  const address = new URL(location.href);
  address.hash = new URLSearchParams(changed.map((key) => [key, JSON.stringify(view[key])]));
  history.replaceState(null, "", address);
}

/** Sets the view from the address. Returns the keys whose values were cut short or do not fit this report. */
function readAddress() {
  Object.assign(view, structuredClone(DEFAULT_VIEW));
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.keys(view).filter((key) => given.has(key) && !readSetting(key, given.get(key)));
}

/** Takes as much of a setting as fits, and returns whether that was all of it. */
function readSetting(key, json) {
  let value;
  try {
    value = JSON.parse(json);
  } catch {
    return false;
  }
  if (!Array.isArray(DEFAULT_VIEW[key])) {
    if (FITS[key](value)) view[key] = value;
    return view[key] === value;
  }
  if (!Array.isArray(value)) return false;
  view[key] = [...new Set(value)].filter(FITS[key]);
  return view[key].length === value.length;
}
