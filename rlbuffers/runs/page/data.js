// The runs, their parameters and their columns, as page_data.py wrote them. A column is known by its name.

const DATA = JSON.parse($("#data").textContent);
const ROW = null; // the row's number, as a column
const RUNS = DATA.runs.map((run, place) => ({ ...run, place, unpacked: new Map() }));
const VARYING = DATA.parameters.filter((parameter) => parameter.values.length > 1);

const parameterNamed = (name) => VARYING.find((parameter) => parameter.name === name);
/** The run's value, as an index into the parameter's sorted `values`. */
const valueIn = (run, parameter) => parameter.of[run.place];
const textIn = (run, parameter) => parameter.values[valueIn(run, parameter)];
const isSetIn = (run, parameter) => valueIn(run, parameter) !== parameter.unset;
const differsIn = (runs, parameter) => new Set(runs.map((run) => valueIn(run, parameter))).size > 1;
/** The runs in lists that agree in all of `parameters`. */
const partition = (runs, parameters) => [
  ...gather(runs, (run) => parameters.map((each) => valueIn(run, each)).join()).values(),
];

function columnLabel(column) {
  const short = column?.replace(/^Diagnostics\//, "") ?? "Row";
  return column !== ROW && DATA.columns.includes(short) ? column : short;
}

function columnOf(run, column) {
  if (!run.unpacked.has(column)) {
    const packed = column === ROW ? run.row : run.columns[DATA.columns.indexOf(column)];
    run.unpacked.set(column, new Float64Array(Uint8Array.from(atob(packed || ""), (c) => c.charCodeAt(0)).buffer));
  }
  return run.unpacked.get(column);
}

/** A Map from each run that has values of `column` against `axis` to its curve. */
function curvesOf(runs, axis, column) {
  const curves = runs.map((run) => [run, curveOf(columnOf(run, axis), columnOf(run, column), run.joined)]);
  return new Map(curves.filter(([, curve]) => curve.x.length));
}
