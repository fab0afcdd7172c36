// Which runs the view shows, how they are grouped, and what each group is called.

const COLOURS = "#2f62d9 #e8710a #13966b #c93a86 #7a52cc #0e9cb8 #b08900 #d13d33 #5f7f1e #6b7487".split(" ");
const ALL_RUNS = "all runs";
const LABEL_SETTINGS = 3; // a label has more settings only if they are needed to tell groups apart

const colourOf = (place) => COLOURS[place] ?? `hsl(${(place * 137.5) % 360}, 55%, ${38 + (place % 3) * 7}%)`;
const excludedValues = (parameter) =>
  new Set(view.excluded.filter((each) => each.parameter === parameter.name).map((each) => each.value));
const keptValues = (parameter, excluded = excludedValues(parameter)) =>
  parameter.values.filter((value) => !excluded.has(value));

function filteredRuns() {
  const filters = VARYING.map((parameter) => [parameter, excludedValues(parameter)]);
  return RUNS.filter((run) => filters.every(([parameter, excluded]) => !excluded.has(textIn(run, parameter))));
}

/** "name = value", with the last part of a dotted name where that says enough. */
function setting(run, parameter) {
  const last = ({ name }) => name.split(".").at(-1);
  const shared = VARYING.some((other) => other !== parameter && last(other) === last(parameter));
  const vague = shared || /^(id|name|kind|type)$/.test(last(parameter));
  return `${vague ? parameter.name : last(parameter)} = ${shortened(textIn(run, parameter), 120)}`;
}

/** Those of `parameters` that go into labels. Two algorithms differ in dozens of settings, and the algorithm names them
 *  best. The choice looks at every run, so a filter renames no group. */
function namingParameters(parameters) {
  const chosen = [];
  const withRole = (...roles) => roles.flatMap((role) => parameters.filter((parameter) => parameter.role === role));
  const having = (runs, parameter) => runs.filter((run) => isSetIn(run, parameter));
  const hasTwoValues = (runs, parameter) => differsIn(having(runs, parameter), parameter);
  const addIfNeeded = (candidates) => {
    for (const parameter of candidates) {
      if (partition(RUNS, chosen).some((runs) => differsIn(runs, parameter))) chosen.push(parameter);
    }
  };
  // The settings that still differ among runs whose labels would so far be the same.
  const openSettings = () => {
    const alike = partition(RUNS, chosen);
    return withRole("text", "number").filter((parameter) => alike.some((runs) => hasTwoValues(runs, parameter)));
  };
  chosen.push(...withRole("algorithm", "environment").filter((parameter) => hasTwoValues(RUNS, parameter)));
  if (openSettings().length > LABEL_SETTINGS) addIfNeeded(withRole("name"));
  const settings = openSettings();
  chosen.push(...settings.slice(0, LABEL_SETTINGS));
  addIfNeeded([...settings, ...withRole("algorithm", "name", "environment", "text", "number", "folder")]);
  return parameters.filter((parameter) => chosen.includes(parameter));
}

/** Returns {groups, naming}. A group is {label, colour, runs, muted, names}: `runs` pass the filters, and `names` has
 *  all its runs. */
function groupRuns() {
  const split = parameterNamed(view.split);
  // What is constant within each panel gives no colour, so that a colour means the same in every panel.
  const panels = partition(RUNS, split ? [split] : []);
  const inPanels = VARYING.filter((parameter) => panels.some((panel) => differsIn(panel, parameter)));
  const grouping = inPanels.filter((parameter) => view.grouping.includes(parameter.name));
  const pinned = inPanels.filter(
    (parameter) => parameter.groups && !grouping.includes(parameter) && keptValues(parameter).length === 1,
  );
  const telling = namingParameters(grouping);
  const naming = [...telling, ...pinned];
  const passing = new Set(filteredRuns());

  const labelOf = (run) => {
    const setIn = (parameters) => parameters.filter((parameter) => isSetIn(run, parameter));
    const choices = [setIn(naming), setIn(grouping.filter((parameter) => parameter.role === "folder")), naming];
    const parameters = choices.find((choice) => choice.length);
    return (
      parameters?.map((parameter) => setting(run, parameter)).join(", ") ?? (passing.size > 1 ? ALL_RUNS : run.name)
    );
  };
  const byValues = ([a], [b]) =>
    telling.map((parameter) => valueIn(a, parameter) - valueIn(b, parameter)).find(Boolean);
  const groups = partition(RUNS, grouping)
    .sort(byValues)
    .flatMap((members, place) => {
      const [runs, names] = [members.filter((run) => passing.has(run)), members.map((run) => run.name)];
      const muted = names.some((name) => view.muted.includes(name));
      return runs.length ? [{ label: labelOf(runs[0]), colour: colourOf(place), runs, muted, names }] : [];
    });
  return { groups, naming };
}

/** A panel {heading, groups} for each value of the view's split, or one panel with no heading. Muted groups are in
 *  none. */
function panelsOf(legend) {
  const groups = legend.filter((group) => !group.muted);
  const split = parameterNamed(view.split);
  if (!split) return [{ heading: "", groups }];
  const panels = split.values.map((text, value) => ({
    heading: `${split.name} = ${shortened(text, 120)}`,
    groups: groups
      .map((group) => ({ ...group, runs: group.runs.filter((run) => valueIn(run, split) === value) }))
      .filter((group) => group.runs.length),
  }));
  return panels.filter((panel) => panel.groups.length);
}

const runsIn = (panels) => panels.flatMap((panel) => panel.groups).flatMap((group) => group.runs);
