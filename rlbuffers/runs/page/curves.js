// The arithmetic of curves. A curve is {x, y, gaps}: x rises strictly, and every number is finite.
// `gaps` maps the index of a point that no line leads to, to a place between it and the point before.

const GRID = 1200; // the most points in a band

const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const ascending = (a, b) => a - b;

function deviation(values) {
  const centre = mean(values);
  return values.length > 1 ? Math.sqrt(sum(values.map((value) => (value - centre) ** 2)) / (values.length - 1)) : 0;
}

/** A Map from each key to its items, in order of first appearance. */
function gather(items, keyOf) {
  const found = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!found.has(key)) found.set(key, []);
    found.get(key).push(item);
  }
  return found;
}

/** An empty row gives no point, and rows with the same x give their mean. A `joined` curve has no gaps. */
function curveOf(xs, ys, joined) {
  const rows = [...xs.keys()].filter((row) => Number.isFinite(xs[row]) && Number.isFinite(ys[row]));
  const byX = gather(rows, (row) => xs[row]);
  const x = [...byX.keys()].sort(ascending);
  return { x, y: x.map((at) => mean(byX.get(at).map((row) => ys[row]))), gaps: joined ? new Map() : gapsIn(x, xs) };
}

/** Where rows at `xs` are missing between the points `x`. A column that is logged only now and then has no gaps. */
function gapsIn(x, xs) {
  const gaps = new Map();
  let next = 0;
  for (const at of [...xs].filter(Number.isFinite).sort(ascending)) {
    while (x[next] < at) next++;
    if (next > 0 && next < x.length && at < x[next]) gaps.set(next, at);
  }
  const steps = x.length - 1;
  return gaps.size <= Math.min(steps / 2, Math.max(3, steps / 10)) ? gaps : new Map();
}

/** The mean over a centred window. Its width is in units of x, so runs that log at different rates smooth alike. */
function smoothed({ x, y, gaps }, width) {
  let [from, to] = [0, 0];
  const window = (at) => {
    while (x[from] < at - width / 2) from++;
    while (to < x.length && x[to] <= at + width / 2) to++;
    return y.slice(from, to);
  };
  return { x, y: width > 0 ? x.map((at) => mean(window(at))) : y, gaps };
}

const canSmooth = ({ x }, width) => x.some((at, place) => x[place + 1] <= at + width / 2);

/** A curve's values at rising places: on the line between its points, and NaN in its gaps and beyond its ends. */
function valuesAt({ x, y, gaps }, places) {
  let next = 0;
  return places.map((at) => {
    while (x[next] < at) next++;
    if (x[next] === at) return y[next];
    if (next === 0 || next === x.length || gaps.has(next)) return NaN;
    return y[next - 1] + ((y[next] - y[next - 1]) * (at - x[next - 1])) / (x[next] - x[next - 1]);
  });
}

const BANDS = {
  deviation: (values, centre) => [centre - deviation(values), centre + deviation(values)],
  error: (values, centre) => [-1, 1].map((side) => centre + (side * deviation(values)) / Math.sqrt(values.length)),
  range: (values) => [least(values), most(values)],
};

/** Points {x, y, low, high, count} across curves, each from the `count` of them that have a value at its x.
 *  Where none has, the values are null. */
function across(curves, band) {
  const edges = ({ x, gaps }) => [x[0], x.at(-1), ...[...gaps].flatMap(([next, at]) => [x[next - 1], at, x[next]])];
  const ends = new Set(curves.flatMap(edges));
  const every = [...new Set([...curves.flatMap((curve) => curve.x), ...ends])].sort(ascending);
  const stride = Math.ceil(every.length / Math.max(GRID, most(curves.map((curve) => curve.x.length))));
  const grid = every.filter((at, place) => place % stride === 0 || ends.has(at));
  const rows = curves.map((curve) => valuesAt(curve, grid));
  return grid.map((x, place) => {
    const values = rows.map((row) => row[place]).filter(Number.isFinite);
    if (!values.length) return { x, y: null, low: null, high: null, count: 0 };
    const y = mean(values);
    const [low, high] = BANDS[band]?.(values, y) ?? [y, y];
    return { x, y, low, high, count: values.length };
  });
}

/** Where groups of curves are compared: as far as the median curve goes, or less far so that each group takes part.
 *  A group that does not get halfway there, or a curve that ends a fifth short, would cost the others too much. */
function commonEnd(groups) {
  const start = least(groups.flat().map(({ x }) => x[0]));
  const lengthOf = ({ x }) => x.at(-1) - start;
  const lengths = groups.flat().map(lengthOf).sort(ascending);
  const median = lengths[Math.floor(lengths.length / 2)];
  const longest = groups.map((curves) => most(curves.map(lengthOf)));
  const goal = least([median, ...longest.filter((length) => length >= median / 2)]);
  return least(
    groups
      .flat()
      .filter((curve) => lengthOf(curve) >= 0.8 * goal)
      .map(({ x }) => x.at(-1)),
  );
}

/** Each curve's mean over the last tenth before `end`, all read at the same places. NaN if it has no value there or
 *  ends before. */
function finalValues(curves, end) {
  const from = end - (end - least(curves.map(({ x }) => x[0]))) / 10;
  const reaches = ({ x }) => x.at(-1) >= end;
  const logged = curves.filter(reaches).flatMap(({ x }) => x.filter((at) => at >= from && at < end));
  const places = [...new Set(logged), end].sort(ascending);
  return curves.map((curve) => (reaches(curve) ? mean(valuesAt(curve, places).filter(Number.isFinite)) : NaN));
}
