// The controls. Each changes the view and is set from the view, so the two cannot disagree.

const columnOption = (column, text) => new Option(text, DATA.columns.indexOf(column));
const zoomsBut = (key, value) => view.zooms.filter((zoom) => zoom[key] !== value);

function connectControls() {
  const axes = [...new Set([...DATA.axes, ROW, ...DATA.columns])];
  $("#axis").append(...axes.map((column) => columnOption(column, columnLabel(column))));
  $("#split").append(
    new Option("nothing", ""),
    ...VARYING.map((parameter, place) => new Option(parameter.name, place)),
  );
  $("#axis").onchange = () => change({ axis: DATA.columns[$("#axis").value] ?? ROW, zooms: [], at: null });
  $("#band").onchange = () => change({ band: $("#band").value });
  $("#smooth").oninput = () => ($("#window").textContent = `${$("#smooth").value}%`);
  $("#smooth").onchange = () => change({ smooth: $("#smooth").valueAsNumber });
  $("#split").onchange = () => change({ split: VARYING[$("#split").value]?.name ?? null, muted: [] });
  $("#log").onchange = () => change({ log: $("#log").checked, zooms: zoomsBut("axis", "yaxis") });
  $("#at").onchange = () => change({ at: $("#at").value ? $("#at").valueAsNumber : null }, showTables);
  $("#reset").onclick = () => change(structuredClone(DEFAULT_VIEW));
  connectAdding();
  $("#groups").hidden = $("#filters").hidden = !VARYING.length;
}

/** A closed list reports a change at each arrow key or letter. Those only browse, and Enter or the button adds. */
function connectAdding() {
  let browsing = false;
  const add = () => $("#add").value && change({ shown: [...view.shown, DATA.columns[$("#add").value]] });
  $("#add").onkeydown = $("#add").onkeypress = (event) => {
    if (event.key === "Enter" && $("#add").value) {
      event.preventDefault();
      add();
    } else if (event.key !== "Enter") {
      browsing = true;
      setTimeout(() => (browsing = false)); // the key may open the list, and then no keyup comes
    }
  };
  $("#add").onchange = () => browsing || add();
  $("#add-chosen").onclick = add;
}

function showControls() {
  $("#axis").value = DATA.columns.indexOf(view.axis);
  $("#band").value = view.band;
  $("#smooth").value = view.smooth;
  $("#window").textContent = view.smooth ? `${view.smooth}%` : "off";
  $("#split").selectedIndex = 1 + VARYING.indexOf(parameterNamed(view.split));
  $("#log").checked = view.log;
  $("#at").value = view.at ?? "";

  const chips = view.shown.map((column) => {
    const onclick = () => change({ shown: toggled(view.shown, column), zooms: zoomsBut("column", column) });
    return element("button", { title: `Remove ${column}`, onclick }, columnLabel(column));
  });
  $("#shown").replaceChildren(...chips);
  const others = DATA.columns.filter((column) => !view.shown.includes(column));
  $("#add").replaceChildren(new Option("Add a column…", ""), ...others.map((column) => columnOption(column, column)));

  for (const { parameter, box, chips } of PARAMETER_CONTROLS) {
    const excluded = excludedValues(parameter);
    box.checked = view.grouping.includes(parameter.name);
    chips.forEach((chip, value) => (chip.ariaPressed = !excluded.has(parameter.values[value])));
  }
}

/** Adds a parameter's box under "Group by", and its values under "Filter". */
function addParameterControls(parameter) {
  const { name, values } = parameter;
  const box = element("input", { type: "checkbox", autocomplete: "off" });
  box.onchange = () => change({ grouping: toggled(view.grouping, name), muted: [] });
  $("#groups").append(element("label", { className: "check" }, box, shortened(name, 120)));

  const filterOf = (value) => ({ parameter: name, value });
  const only = (value) => [
    ...view.excluded.filter((each) => each.parameter !== name),
    ...toggled(values, value).map(filterOf),
  ];
  const chips = values.map((value) => {
    const onclick = (event) =>
      change({ excluded: event.shiftKey ? only(value) : toggled(view.excluded, filterOf(value)) });
    return element("button", { title: `${value}\nShift-click for only this value`, onclick }, value);
  });
  const filter = element("div", { className: "filter", role: "group", ariaLabel: name });
  filter.append(element("p", {}, shortened(name, 120)), element("div", { className: "chips" }, ...chips));
  $("#filters").append(filter);
  return { parameter, box, chips };
}
const PARAMETER_CONTROLS = [...VARYING].sort((a, b) => b.groups - a.groups).map(addParameterControls);

function showLegend(groups) {
  const entries = groups.map(({ label, colour, runs, muted, names }) => {
    const onclick = () =>
      change({ muted: muted ? view.muted.filter((name) => !names.includes(name)) : [...view.muted, names[0]] });
    const parts = [swatch(colour), element("span", {}, label), element("small", {}, counted(runs.length, "run"))];
    return element("button", { title: "Hide or show", ariaPressed: !muted, onclick }, ...parts);
  });
  $("#legend").replaceChildren(...entries);
}
