// Numbers and names as text, and the elements that show them. A run's text enters the page only as a text node or a
// property.

const $ = (selector) => document.querySelector(selector);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function swatch(colour, shape = "") {
  const node = element("span", { className: `swatch ${shape}` });
  node.style.background = colour;
  return node;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const shortened = (text, room) =>
  [...text].length > room
    ? `${[...text].slice(0, room / 2 - 1).join("")}…${[...text].slice(-room / 2).join("")}`
    : text;
const listed = (texts, room) =>
  texts.slice(0, room).join(", ") + (texts.length > room ? ` and ${texts.length - room} more` : "");
const number = (value, digits = 4) =>
  value !== 0 && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e15)
    ? value.toExponential(2)
    : value.toLocaleString(
        "en",
        Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits },
      );
const duration = (s) =>
  s < 120 ? `${number(s, 3)} s` : s < 7200 ? `${number(s / 60, 3)} min` : `${number(s / 3600, 3)} h`;

/** Text for Plotly, which reads a subset of HTML in every label, and %{...} in the labels that it shows on hovering. */
const literal = (text) => text.replace(/[&<>$%]/g, (character) => `&#${character.charCodeAt(0)};`);
