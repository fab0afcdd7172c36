// The table that compares the groups at one step, and the table of the parameters that they have in common.

const PRINTED_COLUMNS = 8; // a wider table is printed as a paragraph for each row

/** Returns {finals, sentence}: a Map from each run that can be compared to its value, and where that is and who is left
 *  out. */
function comparePanel({ heading, groups }, column) {
  const runs = groups.flatMap((group) => group.runs);
  const curves = curvesOf(runs, view.axis, column);
  const prefix = heading && `${heading}: `;
  if (!curves.size) return { finals: new Map(), sentence: `${prefix}No run has values to compare.` };
  const end = view.at ?? commonEnd(groups.map((group) => group.runs.flatMap((run) => curves.get(run) ?? [])));
  const values = finalValues([...curves.values()], end);
  const finals = new Map(
    [...curves.keys()].map((run, place) => [run, values[place]]).filter(([, value]) => Number.isFinite(value)),
  );
  const reason = (last) => (last < end ? `ends at ${number(last)}` : "no values there");
  const leftOut = runs
    .filter((run) => !finals.has(run))
    .map((run) => `${run.name} (${reason(curves.get(run)?.x.at(-1))})`);
  const sentence = `${prefix}Compared at ${columnLabel(view.axis)} = ${number(end)}.`;
  return { finals, sentence: leftOut.length ? `${sentence} Left out: ${leftOut.join(", ")}.` : sentence };
}

// A cell is {content, rank}. Rows are sorted by rank, and a cell with no rank comes last.

function runsCell({ colour, runs }, compared) {
  const count = compared < runs.length ? `${compared} of ${runs.length}` : String(runs.length);
  return {
    content: element("span", { title: runs.map((run) => run.name).join("\n") }, swatch(colour), count),
    rank: compared,
  };
}

function finalCell(values) {
  if (!values.length) return { content: "left out" };
  return {
    content: number(mean(values)) + (values.length > 1 ? ` ± ${number(deviation(values), 2)}` : ""),
    rank: mean(values),
  };
}

function parameterCell(runs, parameter) {
  const values = [...new Set(runs.map((run) => valueIn(run, parameter)))].sort(ascending);
  const content = values.map((value) => parameter.values[value]).join(", ");
  return values[0] === parameter.unset ? { content } : { content, rank: values[0] };
}

function sortedRows(rows, headings) {
  const place = headings.indexOf(view.sort?.by);
  if (place < 0) return rows;
  const [sign, unranked] = [view.sort.descending ? -1 : 1, (row) => row[place].rank === undefined];
  return [...rows].sort((a, b) => unranked(a) - unranked(b) || sign * (a[place].rank - b[place].rank) || 0);
}

function sortingHeading(by, descendingFirst) {
  const sorted = view.sort?.by === by;
  const onclick = () =>
    change({ sort: { by, descending: sorted ? !view.sort.descending : descendingFirst } }, showTables);
  const ariaSort = sorted ? (view.sort.descending ? "descending" : "ascending") : null;
  return element("th", { ariaSort, onclick }, element("button", { title: "Sort by this column" }, by));
}

function fillTable(table, headings, rows) {
  const cell = ({ content }, place) => {
    const node = element("td", { className: content === "(not set)" ? "unset" : "" }, content);
    node.dataset.heading = headings[place].textContent;
    return node;
  };
  const lines = rows.map((row) => element("tr", {}, ...row.map(cell)));
  table.replaceChildren(element("thead", {}, element("tr", {}, ...headings)), element("tbody", {}, ...lines));
  table.classList.toggle("wide", headings.length > PRINTED_COLUMNS);
}

/** The parameters that name the groups come first, and then the others that group. */
function showTables() {
  const { groups, naming } = groupRuns();
  const panels = panelsOf(groups);
  const runs = runsIn(panels);
  const stated = DATA.parameters.filter(
    (parameter) => parameter.role !== "folder" || [view.split, ...view.grouping].includes(parameter.name),
  );
  const weight = (parameter) => 2 * (naming.includes(parameter) || parameter.name === view.split) + parameter.groups;
  const differing = stated.filter((parameter) => differsIn(runs, parameter)).sort((a, b) => weight(b) - weight(a));
  const [column] = view.shown;
  const comparisons = column === undefined ? [] : panels.map((panel) => comparePanel(panel, column));

  const rows = panels.flatMap((panel, place) =>
    panel.groups.map((group) => {
      const values = comparisons[place] && group.runs.flatMap((run) => comparisons[place].finals.get(run) ?? []);
      const first = values ? [runsCell(group, values.length), finalCell(values)] : [runsCell(group, group.runs.length)];
      return [...first, ...differing.map((parameter) => parameterCell(group.runs, parameter))];
    }),
  );
  const measures = comparisons.length ? ["runs", `final ${columnLabel(column)}`] : ["runs"];
  const headings = [...measures, ...differing.map((parameter) => parameter.name)];
  fillTable(
    $("#differ"),
    headings.map((by, place) => sortingHeading(by, place < measures.length)),
    sortedRows(rows, headings),
  );
  $("#final").textContent = [
    ...(differing.length ? [] : ["None differs."]),
    ...(comparisons.length
      ? ["A final value is the mean over the last tenth before a common point, ± the standard deviation across runs."]
      : []),
    ...comparisons.map((comparison) => comparison.sentence),
  ].join("\n");

  const same = stated.filter((parameter) => runs.length && !differsIn(runs, parameter) && isSetIn(runs[0], parameter));
  $("#same-count").parentElement.hidden = !same.length;
  $("#same-count").textContent = `${counted(same.length, "parameter")} in common`;
  const pairs = same.map((parameter) => [{ content: parameter.name }, parameterCell(runs, parameter)]);
  fillTable($("#same"), [element("th", {}, "parameter"), element("th", {}, "value")], pairs);
}
