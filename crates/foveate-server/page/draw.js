// Draws a picture with its marks, at any size: for the screen, and for a download.
"use strict";

const MAX_LETTERS = 40;

/**
 * Fills `canvas` with `image`. `size` is the width and height that the marks' boxes refer to, and `unit` is the
 * canvas pixels in one pixel of a line. A mark has a box, a colour as red, green and blue, and may have a label
 * and its corner, and be faint or dashed. The first mark is on top.
 */
function drawScene(canvas, { image, size, marks }, unit) {
  const pen = canvas.getContext("2d");
  pen.imageSmoothingQuality = "high";
  pen.drawImage(image, 0, 0, canvas.width, canvas.height);
  const scale = [canvas.width / size[0], canvas.height / size[1]];
  const placed = marks.map((mark) => ({ ...mark, box: mark.box.map((edge, at) => edge * scale[at % 2]) })).reverse();
  placed.forEach((mark) => drawOutline(pen, mark, unit));
  // Labels come after all lines, so that no line crosses a word.
  placed.filter((mark) => mark.label && !mark.faint).forEach((mark) => drawLabel(pen, mark, unit));
}

function drawOutline(pen, { box: [x1, y1, x2, y2], colour, faint, dashed }, unit) {
  pen.save();
  pen.globalAlpha = faint ? 0.3 : 1;
  pen.lineJoin = "round";
  pen.setLineDash(dashed ? [7 * unit, 5 * unit] : []);
  for (const [style, width] of [["#0005", 4], [cssColour(colour), 2.5]]) {
    pen.strokeStyle = style;
    pen.lineWidth = width * unit;
    pen.strokeRect(x1, y1, x2 - x1, y2 - y1);
  }
  pen.restore();
}

/** A tab above the box, or inside it where the picture ends. Or inside one of the box's other three corners. */
function drawLabel(pen, { box: [x1, y1, x2, y2], colour, label, corner }, unit) {
  pen.font = `600 ${13 * unit}px system-ui, sans-serif`;
  pen.textBaseline = "middle";
  const [width, height] = [pen.measureText(label).width + 10 * unit, 20 * unit];
  const inside = [[x1, y2 - height], [x2 - width, y2 - height], [x2 - width, y1]];
  const place = inside[corner % 3] ?? [x1 - 1.25 * unit, y1 >= height ? y1 - height : y1];
  const left = Math.max(0, Math.min(place[0], pen.canvas.width - width));
  const top = Math.max(0, Math.min(place[1], pen.canvas.height - height));
  pen.fillStyle = cssColour(colour);
  pen.beginPath();
  pen.roundRect(left, top, width, height, 3 * unit);
  pen.fill();
  pen.fillStyle = 0.299 * colour[0] + 0.587 * colour[1] + 0.114 * colour[2] > 135 ? "#000" : "#fff";
  pen.fillText(label, left + 5 * unit, top + height / 2 + unit / 2);
}

function labelOf({ class: name, score }) {
  return `${[...name].slice(0, MAX_LETTERS).join("")} ${score.toFixed(2)}`;
}

function cssColour(colour) {
  return `rgb(${colour.join(" ")})`;
}

/** The middle of an image, as a small square. */
function thumbnail(image) {
  const canvas = Object.assign(document.createElement("canvas"), { width: 128, height: 128 });
  const side = Math.min(image.width, image.height);
  const pen = canvas.getContext("2d");
  pen.imageSmoothingQuality = "high";
  pen.drawImage(image, (image.width - side) / 2, (image.height - side) / 2, side, side, 0, 0, 128, 128);
  return canvas;
}
