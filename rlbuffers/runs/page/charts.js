// What every Plotly figure shares: its look, and its buttons. Each name from a run goes through `literal`.

const FONT = { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#5d677c" };

/** `picture` is what `savePicture` needs beside the figure. */
function draw(plot, data, layout, picture) {
  const axis = {
    gridcolor: "#edf0f5",
    zerolinecolor: "#d5dae5",
    linecolor: "#d5dae5",
    automargin: true,
    ticklabelstandoff: 5,
  };
  layout = {
    font: FONT,
    margin: { l: 8, r: 12, t: 14, b: 8 },
    hoverlabel: { bgcolor: "#fff", bordercolor: "#ccd2df", font: { color: "#1c2333" }, namelength: -1 },
    showlegend: false,
    ...layout,
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  };
  const button = (title, icon, click) => ({ name: title, title, icon: Plotly.Icons[icon], click });
  const saving = [
    button("Save as a picture", "camera", () => savePicture(plot, picture, "png")),
    button("Save as SVG", "disk", () => savePicture(plot, picture, "svg")),
  ];
  // Plotly's own reset would return to the zoom that the figure was drawn with.
  const unzoom = () => Plotly.relayout(plot, { "xaxis.autorange": true, "yaxis.autorange": true });
  const zooming = layout.xaxis.fixedrange ? [] : ["zoom2d", "pan2d", button("Reset axes", "home", unzoom)];
  const config = {
    responsive: true,
    displaylogo: false,
    doubleClick: "autosize",
    modeBarButtons: [[...saving, ...zooming]],
  };
  Plotly.react(plot, data, layout, config);
}
