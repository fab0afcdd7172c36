// Saves a plot as a picture that explains itself: a title above it, and the whole key and a caption below it.

const PICTURE = { width: 1100, plotHeight: 460, edge: 20, top: 56, axis: 58, line: 19 }; // pixels
const RULER = Object.assign(element("canvas").getContext("2d"), { font: `${FONT.size}px ${FONT.family}` });

const widest = (texts) => Math.ceil(most([0, ...texts.map((text) => RULER.measureText(text).width)]));
const fileName = (title) =>
  [...`${shortened(DATA.title, 24)} ${title}`.match(/[\p{L}\p{M}\p{N}]+(\.\d+)?/gu).join("-")].slice(0, 80).join("");

/** `key` has [text, colour, shape] for each entry, `caption` a sentence for each line, and `labels` the rows of a bar
 *  chart. The key is made of annotations, since Plotly's legend cuts off the entries that it would scroll to. */
function savePicture(plot, { title, key, caption, labels }, format) {
  const { edge, top, axis, line } = PICTURE;
  const left = edge + (labels ? widest(labels) + 10 : 50);
  const entryWidth = widest(key.map(([text]) => `■ ${text}`)) + edge;
  const textWidth = Math.max(entryWidth, widest(caption), 1.5 * widest([title]));
  const width = Math.ceil(Math.max(PICTURE.width, textWidth + 2 * edge, left + PICTURE.width / 2));
  const keyRows = Math.ceil(key.length / Math.floor((width - 2 * edge) / entryWidth));

  const below = (text, column, row) => ({
    text,
    showarrow: false,
    xref: "paper",
    yref: "paper",
    x: 0,
    y: 0,
    xanchor: "left",
    yanchor: "top",
    xshift: edge - left + column * entryWidth,
    yshift: -axis - row * line,
  });
  const entries = key.map(([text, colour, shape], place) =>
    below(
      `<span style="color:${colour}">${shape ? "◆" : "■"}</span> ${literal(text)}`,
      Math.floor(place / keyRows),
      place % keyRows,
    ),
  );
  const sentences = caption.map((sentence, place) => below(literal(sentence), 0, keyRows + 0.5 + place));
  const bottom = Math.ceil(axis + (keyRows + 0.5 + caption.length) * line + edge);

  const layout = {
    ...plot.layout,
    title: { text: literal(title) },
    margin: { l: left, r: plot.layout.margin.r + edge, t: top, b: bottom },
    xaxis: { ...plot.layout.xaxis, automargin: false },
    yaxis: { ...plot.layout.yaxis, automargin: false, ticktext: labels?.map(literal) },
    annotations: [...(plot.layout.annotations ?? []), ...entries, ...sentences],
  };
  const height = top + (labels ? Math.max(28 * labels.length, 70) : PICTURE.plotHeight) + bottom;
  Plotly.downloadImage(
    { data: plot.data, layout },
    { format, width, height, scale: format === "png" ? 2 : 1, filename: fileName(title) },
  );
}
