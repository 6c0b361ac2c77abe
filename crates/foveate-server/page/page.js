// The page's state and controls. Names reach the document only as text.
"use strict";

const PROPOSAL = [255, 255, 255];
const GLIMPSES = [[30, 90, 255], [255, 220, 0], [0, 180, 90]];
/** The list shows this many of the best objects; the picture and the downloads have them all. */
const MAX_ROWS = 300;
const RETRIES = 5;

const $ = (id) => document.getElementById(id);

const DEFAULT_MIN_THRESHOLD = Number($("threshold").min);

const state = {
  token: "",
  /** The server's model description as JSON, to notice a restart with another model. */
  modelJson: null,
  takesGlimpses: false,
  /** Every image that was added. */
  images: [],
  /** By name: its colour, its own threshold, and its chip's parts. */
  classes: new Map(),
  /** The picture on show: its file, its button, and then the server's result or an error. */
  current: null,
  /** The detection that is singled out. */
  chosen: null,
  /** The last image that was decoded, and its address. */
  decoded: { url: null, image: null },
};

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function plural(count, one, many) {
  return `${count} ${count === 1 ? one : many}`;
}

// The server

/** Calls the API. It asks for the token when that is needed, and waits while the server is busy. */
async function call(path, options = {}) {
  for (let waits = 0; ; ) {
    const headers = { "X-Requested-With": "foveate", ...(state.token && { Authorization: `Bearer ${state.token}` }) };
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("the server cannot be reached, or the file cannot be read");
    });
    if (response.ok) return response.json();
    if (response.status === 401) {
      state.token = await askForToken();
    } else if (response.status === 503 && waits++ < RETRIES) {
      await new Promise((wake) => setTimeout(wake, 1000 * (Number(response.headers.get("Retry-After")) || 1)));
    } else {
      // A proxy's refusal is not JSON.
      const refusal = await response.json().catch(() => ({}));
      throw new Error(refusal.error ?? `the server answered ${response.status}`);
    }
  }
}

function askForToken() {
  $("gate-error").textContent = state.token ? "That token is wrong." : "";
  $("token").value = "";
  $("gate").showModal();
  return new Promise((resolve) => {
    // Nothing works without it, so Escape only brings the question back.
    $("gate").onclose = () => $("gate").open || $("gate").showModal();
    $("gate-form").onsubmit = (event) => {
      event.preventDefault();
      $("gate").onclose = null;
      $("gate").close();
      resolve($("token").value.trim());
    };
  });
}

/** Fetches the model description. If it has changed, rebuilds the controls, reruns every image and returns true. */
async function loadModel() {
  const model = await call("model");
  // Replicas behind one address may differ in all else.
  const modelJson = JSON.stringify(model, ["arch", "classes", "thresholds", "size", "traces", "parameters"]);
  if (modelJson === state.modelJson) return false;
  state.modelJson = modelJson;
  state.classes.clear();
  $("classes").replaceChildren();
  $("layer").replaceChildren();
  for (const image of state.images.filter((image) => image.result)) {
    image.result = null;
    enqueueImage(image);
  }
  const facts = [model.arch, plural(model.classes.length, "class", "classes"), model.size.join("×"), model.device];
  state.takesGlimpses = model.traces;
  $("about").textContent = facts.join(" · ");
  model.classes.forEach((name, index) => {
    const [box, count] = [element("input", { type: "checkbox", checked: true }), element("b")];
    const chip = element("label", { title: name }, swatch(), element("bdi", {}, name), count, box);
    chip.style.setProperty("--colour", cssColour(model.colours[index]));
    state.classes.set(name, { colour: model.colours[index], threshold: model.thresholds[index], chip, box, count });
  });
  // The slider filters what the server sent, so that must reach as low as any threshold.
  const sorted = model.thresholds.toSorted((a, b) => a - b);
  $("threshold").min = Math.min(DEFAULT_MIN_THRESHOLD, Math.floor(sorted[0] * 100) / 100);
  $("threshold").value = sorted[sorted.length >> 1];
  arrangeClasses();
  render();
  return true;
}

/** Pictures go to the server one by one, after the model's description has come. */
let work = loadModel().catch((error) => ($("about").textContent = `No model: ${error.message}`));

function enqueueImage(image) {
  work = work.then(() => examine(image));
}

function addPictures(files) {
  const pictures = [...files].map((file) => {
    const picture = { file, button: element("button", { title: file.name, ariaLabel: file.name }, "…") };
    picture.button.onclick = () => show(picture);
    $("strip").append(picture.button);
    state.images.push(picture);
    enqueueImage(picture);
    return picture;
  });
  if (pictures.length) show(pictures[0]);
}

/** The server sends the picture back as the model saw it: upright, and in a format that any browser shows. */
async function examine(picture) {
  try {
    let result;
    do {
      const query = new URLSearchParams({ conf: $("threshold").min, name: picture.file.name });
      result = await call(`explain?${query}`, { method: "POST", body: picture.file });
    } while (await loadModel());
    picture.button.replaceChildren(thumbnail(await decode(result.picture)));
    picture.result = result;
  } catch (error) {
    picture.error = error.message;
    picture.button.replaceChildren("!");
    picture.button.className = "failed";
  }
  if (picture === state.current) show(picture);
}

async function decode(url) {
  const image = element("img", { src: url });
  await image.decode();
  return image;
}

// What is on show

const view = () => document.querySelector("[name=view]:checked").value;
const swatch = () => element("span", { className: "swatch" });

function passing() {
  const least = (found) => ($("own").checked ? state.classes.get(found.class).threshold : Number($("threshold").value));
  return state.current?.result?.detections.filter((found) => found.score >= least(found)) ?? [];
}

function visible() {
  return passing().filter((found) => state.classes.get(found.class).box.checked);
}

/** In the view of glimpses, how the model came to an object, unless it was sure at first sight. */
function traceOf(found) {
  const { traces, detections } = state.current.result;
  return view() === "glimpses" && traces.find((trace) => detections[trace.detection] === found);
}

/** Glimpses are shown for one object at a time. */
function singledOut(objects) {
  return objects.includes(state.chosen) ? state.chosen : objects.find(traceOf);
}

function show(picture) {
  state.current?.button.removeAttribute("aria-current");
  picture.button.setAttribute("aria-current", "true");
  Object.assign(state, { current: picture, chosen: null });
  if (picture.result && !$("layer").length) {
    $("layer").append(...picture.result.maps.map((map) => element("option", {}, `After ${map.layer}`)));
  }
  arrangeClasses();
  render();
}

/** The picture's classes come first. The order holds while the slider moves. */
function arrangeClasses() {
  const names = new Set([...passing().map((found) => found.class), ...state.classes.keys()]);
  names.forEach((name) => $("classes").append(state.classes.get(name).chip));
}

function render() {
  const { file, result, error } = state.current ?? {};
  $("welcome").hidden = Boolean(file);
  $("caption").hidden = $("strip").hidden = !file;
  $("name").textContent = file?.name ?? "";
  $("size").textContent = result ? `${result.width}×${result.height}` : "";
  $("notice").hidden = !file || Boolean(result);
  $("notice").className = error ? "failed" : "";
  $("notice").textContent = error ? `This image was not examined: ${error}.` : "Looking…";
  $("save-picture").disabled = $("save-json").disabled = !result;
  $("layer").hidden = view() !== "attention" || !result?.maps.length;
  $("key").textContent = result ? keyTo(result) : "";
  $("key").hidden = !$("key").textContent;
  renderThreshold();
  renderClasses();
  renderObjects();
  paint();
}

function keyTo({ maps }) {
  if (view() === "attention") {
    if (!maps.length) return "This model has no attention maps. Train one with --attention aca-asa.";
    const [least, most] = maps[$("layer").selectedIndex].gain.map((gain) => gain.toFixed(2));
    return `Orange is above the median gain and blue below. Gains run from ${least} to ${most}.`;
  }
  if (view() !== "glimpses") return "";
  if (!state.takesGlimpses) return "This model takes no glimpses. Train one with --refine or --arch aod.";
  if (!traceOf(singledOut(visible()))) return "The model takes glimpses only of what it is unsure of. None is on show.";
  return "The model starts from the white box, then looks at each numbered one. Choose an object below.";
}

function renderThreshold() {
  const own = [...state.classes.values()].map((entry) => entry.threshold).sort((a, b) => a - b);
  const ends = $("own").checked && own.length ? [own[0], own.at(-1)] : [Number($("threshold").value)];
  $("threshold-value").value = [...new Set(ends.map((end) => end.toFixed(2)))].join(" to ");
}

function renderClasses() {
  const groups = Map.groupBy(passing(), (found) => found.class);
  for (const [name, { chip, count }] of state.classes) {
    count.textContent = groups.get(name)?.length ?? "";
    chip.classList.toggle("present", groups.has(name));
  }
}

function renderObjects() {
  const objects = visible();
  const chosen = singledOut(objects);
  const row = (found, index) => {
    const score = element("span", { className: "score" }, found.score.toFixed(2));
    const parts = [swatch(), element("bdi", {}, found.class), element("span", { className: "bar" }), score];
    const button = element("button", { ariaPressed: String(found === chosen) }, ...parts);
    button.style.setProperty("--colour", cssColour(state.classes.get(found.class).colour));
    button.style.setProperty("--score", `${100 * found.score}%`);
    button.onclick = () => {
      state.chosen = found === chosen ? null : found;
      render();
      $("objects").children[index].firstChild.focus();
    };
    return element("li", {}, button);
  };
  $("objects").replaceChildren(...objects.slice(0, MAX_ROWS).map(row));
  const hasResult = Boolean(state.current?.result);
  $("count").value = hasResult ? objects.length : "";
  $("nothing").hidden = objects.length > 0 && objects.length <= MAX_ROWS;
  if (objects.length) $("nothing").textContent = `The best ${MAX_ROWS} are listed.`;
  else $("nothing").textContent = hasResult ? "None at this threshold, in these classes." : "They will be listed here.";
}

/** What `drawScene` needs for the present view. */
async function scene() {
  const { result } = state.current;
  const objects = visible();
  const chosen = singledOut(objects);
  const marks = objects.map((found) => ({
    box: found.box,
    colour: state.classes.get(found.class).colour,
    label: labelOf(found),
    faint: chosen && found !== chosen,
  }));
  const trace = traceOf(chosen);
  if (trace) {
    const look = (box, step) => {
      const colour = step ? GLIMPSES[(step - 1) % GLIMPSES.length] : PROPOSAL;
      return { box, colour, label: `${step || "start"}`, corner: step, dashed: true };
    };
    marks.unshift(...[trace.proposal, ...trace.glimpses].map(look));
  }
  const url = (view() === "attention" && result.maps[$("layer").selectedIndex]?.drawing) || result.picture;
  if (state.decoded.url !== url) state.decoded = { url, image: decode(url) };
  return { marks, size: [result.width, result.height], image: await state.decoded.image };
}

let paintings = 0;

async function paint() {
  const [canvas, painting] = [$("canvas"), ++paintings];
  const shown = state.current?.result && (await scene());
  if (painting !== paintings) return;
  canvas.hidden = !shown;
  if (!shown) return;
  const scale = Math.min($("stage").clientWidth / shown.size[0], $("stage").clientHeight / shown.size[1]);
  const [width, height] = shown.size.map((side) => Math.max(1, Math.floor(side * scale)));
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  canvas.ariaLabel = `${state.current.file.name}, with ${plural(visible().length, "object", "objects")} marked`;
  drawScene(canvas, shown, devicePixelRatio);
}

// Downloads

function save(blob, { name }, ending) {
  const link = element("a", { href: URL.createObjectURL(blob), download: name.replace(/\.[^.]*$/, "") + ending });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

$("save-json").onclick = () => {
  const { file, result: { image, width, height } } = state.current;
  const line = JSON.stringify({ image, width, height, detections: visible() });
  save(new Blob([`${line}\n`], { type: "application/json" }), file, ".json");
};

$("save-picture").onclick = async () => {
  const [{ file, result }, ending] = [state.current, `-${view()}.jpg`];
  const [shown, { width, height }] = await Promise.all([scene(), decode(result.picture)]);
  const canvas = element("canvas", { width, height });
  drawScene(canvas, shown, Math.max(1, Math.sqrt(width * height) / 650));
  canvas.toBlob((blob) => save(blob, file, ending), "image/jpeg", 0.92);
};

// Controls

$("add").onclick = $("welcome").onclick = () => $("files").click();
$("files").onchange = () => {
  addPictures($("files").files);
  $("files").value = "";
};
$("threshold").oninput = () => {
  $("own").checked = false;
  render();
};
for (const id of ["own", "views", "layer", "classes"]) $(id).onchange = render;
for (const [id, checked] of [["all", true], ["none", false]]) {
  $(id).onclick = () => {
    state.classes.forEach(({ box }) => (box.checked = checked));
    render();
  };
}
$("strip").onkeydown = ({ key, target }) => {
  const next = { ArrowLeft: target.previousElementSibling, ArrowRight: target.nextElementSibling }[key];
  next?.focus();
  next?.click();
};

document.addEventListener("paste", (event) => addPictures(event.clipboardData.files));
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop") addPictures(event.dataTransfer.files);
  });
}
new ResizeObserver(paint).observe($("stage"));
