// Helpers that build elements and format numbers. A string only ever becomes a text node, never markup.
"use strict";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(3)) if (child != null && child !== false) node.append(child);
  return node;
}

const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

async function unpack(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const count = (value) => Math.round(value).toLocaleString("en");
const rounded = (value) => (Math.abs(value) >= 100 ? count(value) : String(Number(value.toPrecision(3))));
const percent = (value) => `${(100 * value).toFixed(value > 5e-4 && value < 0.1 ? 1 : 0)}%`;
const seconds = (value) => `${rounded(value)} s`;
const legend = (items) =>
  el("p", { class: "legend" }, items.map(([kind, label]) => el("span", {}, el("i", { class: kind }), label)));
