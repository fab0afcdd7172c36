// The controls, and what they select. Text from a run enters the page only as a text node or a property.

const $ = (selector) => document.querySelector(selector);
const DATA = JSON.parse($("#data").textContent);
const ROW = -1; // the row's number, as a column
const RUNS = DATA.runs.map((run, place) => ({ ...run, place, unpacked: new Map() }));
const VARYING = DATA.parameters.filter((parameter) => parameter.values.length > 1);

const state = {
  shown: new Set(DATA.first),
  grouping: new Set(VARYING.filter((parameter) => parameter.groups)),
  excluded: new Map(VARYING.map((parameter) => [parameter, new Set()])),
  muted: new Set(), // keys of groups
};

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const columnName = (column) => DATA.columns[column] ?? "Row";
const columnLabel = (column) => {
  const short = columnName(column).replace(/^Diagnostics\//, "");
  return short !== columnName(column) && DATA.columns.includes(short) ? columnName(column) : short;
};
const valueIn = (run, parameter) => parameter.of[run.place];
const differsIn = (runs, parameter) => new Set(runs.map((run) => valueIn(run, parameter))).size > 1;
const flip = (set, member) => set.delete(member) || set.add(member);

function swatch(colour, shape = "") {
  const node = element("span", { className: `swatch ${shape}` });
  node.style.background = colour;
  return node;
}

/** The last part of a dotted name, where that tells it from the others. */
function brief(parameter) {
  const last = ({ name }) => name.split(".").at(-1);
  return VARYING.filter((other) => last(other) === last(parameter)).length > 1 ? parameter.name : last(parameter);
}

function columnOf(run, column) {
  if (!run.unpacked.has(column)) {
    const bytes = Uint8Array.from(atob((column === ROW ? run.row : run.columns[column]) || ""), (c) => c.charCodeAt(0));
    run.unpacked.set(column, new Float64Array(bytes.buffer));
  }
  return run.unpacked.get(column);
}

const curveIn = (run, column) => curveOf(columnOf(run, Number($("#axis").value)), columnOf(run, column));

/** Groups {key, label, colour, runs} of the runs that pass the filters. A filter changes no group's colour. */
function groupsOf(runs, parameters) {
  const keyOf = (run) => parameters.map((parameter) => String(valueIn(run, parameter)).padStart(6, "0")).join();
  // A label leaves out what the parameters before it already tell: two algorithms differ in dozens of settings.
  const telling = [];
  const kinds = (some) => new Set(runs.map((run) => some.map((parameter) => valueIn(run, parameter)).join())).size;
  const unset = (parameter) => parameter.values.includes("(not set)") + 2 * Boolean(parameter.derived);
  for (const parameter of [...parameters].sort((a, b) => unset(a) - unset(b) || a.values.length - b.values.length)) {
    if (kinds([...telling, parameter]) > kinds(telling)) telling.push(parameter);
  }
  const labelOf = (run) => telling.map((each) => `${brief(each)} = ${shortened(each.values[valueIn(run, each)], 120)}`);
  const members = gather(runs, keyOf);
  return [...new Set(RUNS.map(keyOf))].sort().flatMap((key, place) => {
    if (!members.has(key)) return [];
    const label = labelOf(members.get(key)[0]).join(", ") || (runs.length > 1 ? "all runs" : runs[0].name);
    return [{ key, label, colour: colourOf(place), runs: members.get(key) }];
  });
}

function showLegend(groups) {
  const entries = groups.map(({ key, label, colour, runs }) => {
    const entry = element("button", { title: "Hide or show" }, swatch(colour), element("span", {}, label));
    entry.append(element("small", {}, counted(runs.length, "run")));
    entry.ariaPressed = !state.muted.has(key);
    entry.onclick = () => {
      flip(state.muted, key);
      update();
      $("#legend").children[entries.indexOf(entry)].focus();
    };
    return entry;
  });
  $("#legend").replaceChildren(...entries);
}

function showCurves(groups, split) {
  for (const plot of document.querySelectorAll("#curves .plot")) Plotly.purge(plot);
  $("#curves").replaceChildren();
  const drawings = [...state.shown].flatMap((column, place) => addCard(column, groups, split, place === 0));
  for (const drawing of drawings) drawing(); // once every card has its final width
}

/** Adds a column's card, with a panel for each value of `split`. Returns the functions that draw them. */
function addCard(column, groups, split, first) {
  const runs = groups.flatMap((group) => group.runs);
  const raw = new Map(runs.map((run) => [run, curveIn(run, column)]).filter(([, curve]) => curve.x.length));
  const ends = [...raw.values()].flatMap((curve) => [curve.x[0], curve.x.at(-1)]);
  const width = ((most(ends) - least(ends)) * $("#smooth").value) / 100;
  const [logarithmic, against] = [$("#log").checked, columnLabel(Number($("#axis").value))];
  const panelOf = (run) => (split ? valueIn(run, split) : 0);

  const panels = [...new Set([...raw.keys()].map(panelOf))].sort(ascending).map((value) => {
    const traces = groups.flatMap((group) => {
      const members = group.runs.filter((run) => raw.has(run) && panelOf(run) === value);
      const curves = members.map((run) => smoothed(raw.get(run), width));
      return curves.length ? curveTraces({ ...group, curves }, $("#band").value, logarithmic) : [];
    });
    const heading = split ? `${split.name} = ${shortened(split.values[value], 120)}` : "";
    return { traces, heading, plot: element("div", { className: "plot" }) };
  });

  const values = panels.flatMap((panel) => panel.traces.flatMap((trace) => trace.y)).filter(Number.isFinite);
  const drawn = logarithmic ? values.filter((y) => y > 0).map(Math.log10) : values;
  const hints = [];
  if (raw.size < runs.length) {
    hints.push(`${counted(runs.length - raw.size, "run")} of ${runs.length} with no values against ${against}.`);
  }
  if (drawn.length < values.length) hints.push("Values of 0 or less are off the logarithmic scale.");
  const drawnPoints = (meta) =>
    panels.flatMap((panel) => panel.traces).flatMap((trace) => (trace.meta === meta ? trace.y : [])).filter(Number.isFinite).length;
  if (first && drawnPoints("whole") < drawnPoints("mean")) {
    hints.push("A line is dotted where only some of its runs reach.");
  }
  const cells = panels.map(({ heading, plot }) => element("div", {}, heading && element("h3", {}, heading), plot));
  $("#curves").append(
    element(
      "section", { className: first || panels.length > 1 ? "card wide" : "card" },
      element("h2", {}, columnLabel(column)),
      element("p", { className: "hint" }, hints.join(" ")),
      element("div", { className: "panels" }, ...cells),
    ),
  );

  // Panels share their scales, or they could not be compared by eye.
  const shared = (numbers, room) => {
    const [low, high] = [least(numbers), most(numbers)];
    return panels.length > 1 && low < high ? { range: [low - (high - low) * room, high + (high - low) * room] } : {};
  };
  return panels.map(({ traces, heading, plot }) => () => {
    const xaxis = { type: "linear", title: { text: literal(shortened(against, 80)), standoff: 6, font: { size: 12 } }, exponentformat: "SI" };
    const yaxis = { type: logarithmic ? "log" : "linear", exponentformat: "SI", ...shared(drawn, 0.05) };
    const layout = { xaxis: { ...xaxis, ...shared(ends, 0.01) }, yaxis, hovermode: groups.length > 12 ? "closest" : "x unified" };
    draw(plot, traces, layout, [columnLabel(column), heading].filter(Boolean).join(", "));
  });
}

/** Sizes a card, and returns the function that draws its bars. */
function addBars(card, rows, drawRows, hint, otherwise) {
  const plot = card.querySelector(".plot");
  card.querySelector(".hint").textContent = rows.length ? hint : otherwise;
  plot.hidden = !rows.length;
  card.classList.toggle("wide", rows.some((row) => row.label.length > 34));
  Plotly.purge(plot);
  plot.style.height = `${34 + 28 * rows.length}px`;
  return () => {
    const key = rows.length ? drawRows(plot, rows) : [];
    card.querySelector(".key").replaceChildren(...key.map(([name, ...look]) => element("span", {}, swatch(...look), name)));
  };
}

function addTimes(groups) {
  const rows = groups.flatMap(({ label, runs }) => {
    const timed = runs.filter((run) => sum(run.times.map(([, seconds]) => seconds)) > 0);
    const parts = [...gather(timed.flatMap((run) => run.times), ([part]) => part)];
    const seconds = new Map(parts.map(([part, found]) => [part, sum(found.map(([, s]) => s)) / timed.length]));
    return timed.length ? [{ label, seconds }] : [];
  });
  return addBars($("#time"), rows, drawTimes, "Shares of a run's time, and its mean total.", "These runs logged no times.");
}

function addFills(runs) {
  const byField = gather(runs.flatMap((run) => run.fills), (fill) => JSON.stringify([fill.field, fill.limit]));
  const rows = [...byField.values()].map((fills) => ({
    label: fills[0].field,
    limit: fills[0].limit,
    share: fills[0].limit ? mean(fills.map((fill) => fill.share)) : null,
    mean: fills[0].limit ? null : mean(fills.map((fill) => fill.mean)),
    longest: most(fills.map((fill) => fill.longest)),
    crops: sum(fills.map((fill) => fill.crops)),
  }));
  let hint = "Each field's use of its memory, and its longest against its maximum.";
  if (rows.some((row) => !row.limit)) hint += " One with no maximum has no padding, and shows its mean against its longest.";
  return addBars($("#fill"), rows, drawFills, hint, "These runs logged no field of varying size.");
}

function fillTable(table, names, rows) {
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, ...[cell].flat())));
  table.replaceChildren(element("thead", {}, line("th", names)), element("tbody", {}, ...rows.map((row) => line("td", row))));
}

function showParameters(groups, runs) {
  const stated = DATA.parameters.filter((parameter) => !parameter.derived || state.grouping.has(parameter));
  const differing = stated.filter((parameter) => differsIn(runs, parameter)).sort((a, b) => b.groups - a.groups);
  const [column] = state.shown;
  const final = (members) => {
    const values = members.map((run) => curveIn(run, column)).filter((curve) => curve.x.length).map(finalValue);
    return values.length ? number(mean(values)) + (values.length > 1 ? ` ± ${number(deviation(values), 2)}` : "") : "";
  };
  const valuesOf = (members, parameter) =>
    [...new Set(members.map((run) => valueIn(run, parameter)))].sort(ascending).map((value) => parameter.values[value]).join(", ");
  const rows = groups.map(({ colour, runs: members }) => [
    element("span", { title: members.map((run) => run.name).join("\n") }, swatch(colour), String(members.length)),
    ...(column === undefined ? [] : [final(members)]),
    ...differing.map((parameter) => valuesOf(members, parameter)),
  ]);
  const heads = ["runs", ...(column === undefined ? [] : [`final ${columnLabel(column)}`])];
  fillTable($("#differ"), [...heads, ...differing.map((parameter) => parameter.name)], rows);
  $("#final").textContent = `${differing.length ? "" : "None differs. "}The final value is the mean over each run's last tenth, ± the standard deviation across runs.`;

  const same = stated.filter((parameter) => runs.length && !differsIn(runs, parameter));
  const pairs = same.map((parameter) => [parameter.name, valuesOf(runs, parameter)]).filter(([, value]) => value !== "(not set)");
  $("#same-count").textContent = `${counted(pairs.length, "parameter")} in common`;
  fillTable($("#same"), ["parameter", "value"], pairs);
}

function showColumns() {
  const chips = [...state.shown].map((column) => {
    const onclick = () => state.shown.delete(column) && update();
    return element("button", { title: `Remove ${columnName(column)}`, onclick }, columnLabel(column));
  });
  $("#shown").replaceChildren(...chips);
  const others = [...DATA.columns.keys()].filter((column) => !state.shown.has(column));
  $("#add").replaceChildren(new Option("Add a column…", ""), ...others.map((column) => new Option(columnName(column), column)));
}

function update() {
  const passing = RUNS.filter((run) => VARYING.every((each) => !state.excluded.get(each).has(valueIn(run, each))));
  const split = VARYING[$("#split").value];
  // What is constant within each panel gives no colour, so that a colour means the same in every panel.
  const panels = [...gather(RUNS, (run) => split && valueIn(run, split)).values()];
  const grouping = VARYING.filter((each) => state.grouping.has(each) && panels.some((panel) => differsIn(panel, each)));
  const groups = groupsOf(passing, grouping);
  const visible = groups.filter((group) => !state.muted.has(group.key));
  const runs = visible.flatMap((group) => group.runs);
  const lines = visible.flatMap((group) => {
    if (!split) return [group];
    return [...gather(group.runs, (run) => valueIn(run, split))].sort(([a], [b]) => a - b).map(([value, members]) => {
      const label = `${brief(split)} = ${split.values[value]}${groups.length > 1 ? `, ${group.label}` : ""}`;
      return { ...group, label, runs: members };
    });
  });

  const thinned = RUNS.some((run) => run.rows > DATA.points) ? `; long logs are averaged down to ${counted(DATA.points, "point")}` : "";
  const share = runs.length < RUNS.length ? `${runs.length} of ` : "";
  $("#count").textContent = `${share}${counted(RUNS.length, "run")} in ${counted(lines.length, "group")}${thinned}`;
  $("#window").textContent = $("#smooth").value > 0 ? `${$("#smooth").value}%` : "off";
  showColumns();
  showLegend(groups);
  const scrolled = scrollY; // the page is briefly shorter while its charts are replaced
  showCurves(visible, split);
  for (const drawing of [addTimes(lines), addFills(runs)]) drawing();
  showParameters(lines, runs);
  scrollTo(scrollX, scrolled);
}

function regroup() {
  state.muted.clear();
  update();
}

function addControls() {
  const axes = [...new Set([...DATA.axes, ROW, ...DATA.columns.keys()])];
  $("#axis").append(...axes.map((column) => new Option(columnLabel(column), column)));
  $("#split").append(new Option("nothing", ""), ...VARYING.map((parameter, place) => new Option(parameter.name, place)));
  for (const id of ["#axis", "#band", "#log", "#smooth"]) $(id).onchange = update;
  $("#smooth").oninput = () => ($("#window").textContent = `${$("#smooth").value}%`);
  $("#split").onchange = regroup;
  $("#add").onchange = () => state.shown.add(Number($("#add").value)) && update();

  $("#groups").hidden = $("#filters").hidden = !VARYING.length;
  for (const parameter of [...VARYING].sort((a, b) => b.groups - a.groups)) {
    const onchange = () => flip(state.grouping, parameter) && regroup();
    const box = element("input", { type: "checkbox", checked: state.grouping.has(parameter), onchange });
    $("#groups").append(element("label", { className: "check" }, box, shortened(parameter.name, 120)));

    const excluded = state.excluded.get(parameter);
    const chips = parameter.values.map((text, value) => {
      const onclick = (event) => {
        flip(excluded, value);
        if (event.shiftKey) parameter.values.forEach((_, other) => (other === value ? excluded.delete(other) : excluded.add(other)));
        chips.forEach((chip, each) => (chip.ariaPressed = !excluded.has(each)));
        update();
      };
      return element("button", { title: `${text}\nShift-click for only this value`, ariaPressed: true, onclick }, text);
    });
    const filter = element("div", { className: "filter", role: "group", ariaLabel: parameter.name });
    filter.append(element("p", {}, shortened(parameter.name, 120)), element("div", { className: "chips" }, ...chips));
    $("#filters").append(filter);
  }
}

document.title = $("#title").textContent = DATA.title || "Runs";
$("#notes").hidden = !DATA.notes.length;
$("#notes").open = DATA.notes.length <= 3;
$("#notes summary").textContent = `${counted(DATA.notes.length, "note")} on the logs`;
$("#notes ul").append(...DATA.notes.map((note) => element("li", {}, note)));
addControls();
update();
