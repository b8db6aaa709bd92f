"use strict";
const SIDE = 580;
const tip = document.getElementById("tip");
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const spelled = (number) => number.toLocaleString("en-US");

function elementsIn(grid, number, across) {
  const [row, column] = [Math.floor(number / across), number % across];
  const height = Math.min(grid.cell[0], grid.shape[0] - row * grid.cell[0]);
  return height * Math.min(grid.cell[1], grid.shape[1] - column * grid.cell[1]);
}

function describe(grid, number, across) {
  const [differing, region, place, index, expected, actual, writer, thread] = grid.cells[number];
  const word = (key) => grid.words[key];
  const lines = [
    index ? `index [${index.join(", ")}]` : word(region),
    `byte ${spelled(Math.floor(place / 2))}${grid.nibbles ? [", low", ", high"][place % 2] + " nibble" : ""}`,
    `expected ${word(expected)}`,
    `found    ${word(actual)}`,
    word(writer) + (thread === null ? "" : `, thread ${thread}`),
  ];
  const all = elementsIn(grid, number, across);
  if (all > 1) lines.push(`${spelled(differing)} of the cell's ${spelled(all)} elements differ`);
  return lines.filter(Boolean).join("\n");
}

// Sizes the canvas for a grid. Returns the cells' size and a function that paints one.
function prepare(canvas, grid, side) {
  const [down, across] = grid.shape.map((size, axis) => Math.ceil(size / grid.cell[axis]));
  // True to the shape, but no cell is too small to see and no picture too thin to point at.
  const [high, wide] = [down, across].map((count, axis) => {
    const length = Math.max(96, (side * grid.shape[axis]) / Math.max(...grid.shape));
    return Math.max(2, Math.min(24, Math.floor(length / count)));
  });
  [canvas.width, canvas.height] = [across * wide, down * high];
  const pen = canvas.getContext("2d");
  const colours = {};
  const fill = (name, number, strength) => {
    pen.globalAlpha = strength;
    pen.fillStyle = colours[name] ??= colour(name);
    pen.fillRect((number % across) * wide, Math.floor(number / across) * high, wide, high);
  };
  return { down, across, high, wide, pen, fill };
}

function showTips(canvas, down, across, textOf) {
  canvas.addEventListener("mousemove", (event) => {
    const box = canvas.getBoundingClientRect();
    const part = (offset, length, count) => Math.max(0, Math.min(count - 1, Math.floor((offset / length) * count)));
    const text = textOf(part(event.clientY - box.top, box.height, down) * across + part(event.clientX - box.left, box.width, across));
    if ((tip.hidden = !text)) return;
    tip.textContent = text;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
  });
  canvas.addEventListener("mouseleave", () => (tip.hidden = true));
}

function drawBytes(canvas, grid) {
  const { down, across, high, wide, pen, fill } = prepare(canvas, grid, SIDE);
  grid.cells.forEach((cell, number) => {
    if (!cell) return;
    const region = grid.words[cell[1]];
    const ground = { data: "agrees", "never written": "never-written" }[region] ?? "padding";
    fill(ground, number, 1);
    const share = cell[0] / elementsIn(grid, number, across);
    if (share) fill(ground === "padding" ? "padding-differs" : "differs", number, 0.45 + 0.55 * share);
  });
  pen.globalAlpha = 0.8;
  pen.fillStyle = colour("ink");
  const [tall, broad] = (grid.fractal ?? [0, 0]).map((size, axis) => (size / grid.cell[axis]) * [high, wide][axis]);
  if (Math.min(tall, broad) >= 4) {
    for (let y = tall; y < canvas.height; y += tall) pen.fillRect(0, y - 0.5, canvas.width, 1);
    for (let x = broad; x < canvas.width; x += broad) pen.fillRect(x - 0.5, 0, 1, canvas.height);
  }
  showTips(canvas, down, across, (number) => grid.cells[number] && describe(grid, number, across));
}

function drawHeat(canvas, grid) {
  // It stands alone, so a wide output may take the page's width.
  const side = grid.shape[1] >= 2 * grid.shape[0] ? 1.8 * SIDE : SIDE;
  const { down, across, fill } = prepare(canvas, grid, side);
  grid.heat.forEach(([step], number) => fill(`heat-${step}`, number, 1));
  showTips(canvas, down, across, (number) => {
    const [, ratio, row, column, expected, actual] = grid.heat[number];
    return `row ${row}, column ${column}\nexpected ${expected}\nfound    ${actual}\nerror / tolerance ${ratio}`;
  });
}

for (const figure of document.querySelectorAll("figure")) {
  const grid = JSON.parse(figure.querySelector("script").textContent);
  (grid.heat ? drawHeat : drawBytes)(figure.querySelector("canvas"), grid);
}
