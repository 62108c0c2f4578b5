// The page's state and controls. Users' text reaches the page only as `textContent` or on a canvas.

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const images = [...getElement("images").children];
const controls = getElement("controls").elements;
const nudgeRows = [...document.querySelectorAll(".nudge-row")];
const cameras = data.cameras.map((camera) => ({ ...camera, nudge: [0, 0, 0, 0, 0, 0] }));
const state = { camera: cameras[0], frameIndex: 0, sceneRevision: 0 };

const overlay = new OverlayView(getElement("overlay"), data.colours, data.depthRangeM, (zoom) => {
  getElement("zoom-level").textContent = `${zoom.toFixed(1)}×`;
});
const scene = new SceneView(getElement("scene"), findUprightFrame(cameras.map((c) => c.pose).filter(Boolean)));

function isNudged(camera) {
  return camera.nudge.some(Boolean);
}

/** A nudge is in centimetres and degrees, along and about the camera's own body axes. */
function computeNudgedPose({ pose, nudge }) {
  return composePoses(pose ?? IDENTITY_POSE, buildPose(nudge.slice(0, 3).map((cm) => cm / 100), nudge.slice(3)));
}

/** Return the lens, the pose and the verdict that the controls select for a camera. */
function getShownCamera(camera) {
  if (controls.pose.value === "guess" && camera.guessPose) {
    return { lens: camera.guessLens, pose: camera.guessPose, verdict: "guess" };
  }
  if (controls.pose.value === "nudged" && isNudged(camera)) {
    return { lens: camera.lens, pose: computeNudgedPose(camera), verdict: "guess" };
  }
  return { lens: camera.lens, pose: camera.pose ?? IDENTITY_POSE, verdict: camera.verdict };
}

function getPoints(frame) {
  return frame.points ??= decodePoints(frame.encodedPoints);
}

function describeShownPose() {
  const { camera } = state;
  if (controls.pose.value === "nudged") return "Nudged: a guess, not a calibration";
  if (controls.pose.value === "guess") return "First guess, with the stated intrinsics";
  if (camera.verdict !== "failed") return `Result: ${camera.verdict}`;
  return camera.pose ? "Failed: this is the first guess" : "Failed: looking along the LiDAR's x";
}

function formatNumbers(values, digits) {
  return `[${values.map((value) => Number(value.toFixed(digits))).join(", ")}]`;
}

function formatPoseLines(pose, digits) {
  const { xyzM, rpyDeg } = decomposePose(pose);
  return [`xyz_m: ${formatNumbers(xyzM, digits)}`, `rpy_deg: ${formatNumbers(rpyDeg, digits)}`];
}

/** Return the result's rig file, in which each nudged camera is a guess. */
function formatRig() {
  const entries = cameras.map((camera) => {
    if (!isNudged(camera)) return camera.entry;
    const lines = formatPoseLines(computeNudgedPose(camera), 6);
    return camera.entryWithoutPose + lines.map((line) => `    ${line}\n`).join("");
  });
  return "# Saved from a report. A nudged camera is a guess: calibrate again from it.\n" + data.rigHead + entries.join("");
}

function saveRig() {
  const link = Object.assign(document.createElement("a"), { download: "rig.yaml" });
  link.href = URL.createObjectURL(new Blob([formatRig()], { type: "application/yaml" }));
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function updateOverlay() {
  const frame = state.camera.frames[state.frameIndex];
  const [, guessChoice, nudgedChoice] = controls.pose;
  guessChoice.disabled = !state.camera.guessPose;
  nudgedChoice.disabled = !isNudged(state.camera);
  if ([...controls.pose].some((choice) => choice.checked && choice.disabled)) controls.pose.value = "result";
  controls.colouring[1].disabled = !frame?.hasIntensity;
  if (!frame?.hasIntensity) controls.colouring.value = "depth";

  const shown = getShownCamera(state.camera);
  Object.assign(getElement("shown-pose"), { textContent: describeShownPose(), className: `verdict ${shown.verdict}` });
  getElement("pose-values").textContent = formatPoseLines(shown.pose, 3).join("\n");
  const legend = controls.colouring.value === "depth" ? data.depthRangeM.map((m) => `${m} m`) : ["strong", "weak"];
  [getElement("legend-start").textContent, getElement("legend-end").textContent] = legend;
  getElement("stage").classList.toggle("empty", !frame);
  if (!frame) return;
  overlay.show({
    ...shown,
    image: images[frame.imageIndex],
    points: getPoints(frame),
    colouring: controls.colouring.value,
    edgesOnly: controls.edges.checked,
    size: controls.size.valueAsNumber,
    opacity: controls.opacity.valueAsNumber,
  });
}

/** Show the current frame's cloud, from each camera that has that frame. */
async function updateScene() {
  const revision = ++state.sceneRevision;
  const frameName = state.camera.frames[state.frameIndex]?.name;
  const sensors = [...data.lidars], clouds = [];
  for (const camera of cameras) {
    const { lens, pose, verdict } = getShownCamera(camera);
    const frame = camera.frames.find((each) => each.name === frameName);
    sensors.push({ name: camera.name, verdict, pose, aspect: lens.width / lens.height });
    if (!frame || (verdict === "failed" && camera !== state.camera)) continue;
    const pixels = await (frame.pixels ??= readPixels(images[frame.imageIndex]));
    if (revision !== state.sceneRevision) return;
    const key = JSON.stringify([lens, pose]);
    if (frame.cloudKey !== key) [frame.cloudKey, frame.cloud] = [key, colourPoints(getPoints(frame).xyz, pixels, lens, pose)];
    clouds.push(frame.cloud);
  }
  scene.show(sensors, clouds);
  if (!scene.target) scene.setViewpoint(clouds.length ? "cloud" : "rig");
  getElement("scene-frame").textContent = frameName === undefined ? "" : `Frame ${frameName}.`;
}

function updateViews() {
  updateOverlay();
  updateScene();
}

/** `activeInput` is left as the user is typing it. */
function updateNudgeControls(activeInput) {
  nudgeRows.forEach((row, axis) => {
    for (const input of row.querySelectorAll("input")) if (input !== activeInput) input.value = state.camera.nudge[axis];
  });
  cameras.forEach((camera, index) => getElement(`tab-${index}`).classList.toggle("nudged", isNudged(camera)));
  getElement("reset").disabled = !isNudged(state.camera);
  getElement("save").disabled = !cameras.some(isNudged);
}

function setNudge(nudge, activeInput) {
  state.camera.nudge = nudge;
  controls.pose.value = "nudged";
  updateNudgeControls(activeInput);
  updateViews();
}

function selectFrame(index) {
  const count = state.camera.frames.length;
  controls.frame.selectedIndex = state.frameIndex = count && (index + count) % count;
  updateViews();
}

function selectCamera(index) {
  const frameName = state.camera.frames[state.frameIndex]?.name;
  state.camera = cameras[index];
  cameras.forEach((_, other) => {
    getElement(`tab-${other}`).setAttribute("aria-pressed", other === index);
    getElement(`details-${other}`).classList.toggle("inactive", other !== index);
  });
  controls.frame.replaceChildren(...state.camera.frames.map((frame) => new Option(frame.name)));
  if (isNudged(state.camera)) controls.pose.value = "nudged";
  overlay.zoomAtCentre(0);
  updateNudgeControls();
  selectFrame(Math.max(state.camera.frames.findIndex((frame) => frame.name === frameName), 0));
}

nudgeRows.forEach((row, axis) => {
  const { min, max } = row.querySelector("[type=number]");
  const setValue = (value, activeInput) => {
    if (!Number.isFinite(value)) return;
    setNudge(state.camera.nudge.with(axis, Number(clampValue(value, min, max).toFixed(4))), activeInput);
  };
  row.addEventListener("input", ({ target }) => setValue(target.valueAsNumber, target));
  row.addEventListener("change", () => updateNudgeControls());
  for (const button of row.querySelectorAll("button")) {
    button.addEventListener("click", () =>
      setValue(state.camera.nudge[axis] + button.dataset.step * controls.step.value));
  }
});

const clickHandlers = {
  "previous-frame": () => selectFrame(state.frameIndex - 1),
  "next-frame": () => selectFrame(state.frameIndex + 1),
  "zoom-in": () => overlay.zoomAtCentre(1.5),
  "zoom-out": () => overlay.zoomAtCentre(1 / 1.5),
  "zoom-level": () => overlay.zoomAtCentre(0),
  reset: () => setNudge([0, 0, 0, 0, 0, 0]),
  save: saveRig,
};
for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).addEventListener("click", handler);
for (const element of document.querySelectorAll("[data-camera]")) {
  element.addEventListener("click", () => selectCamera(Number(element.dataset.camera)));
}
for (const button of document.querySelectorAll("[data-viewpoint]")) {
  button.addEventListener("click", () => scene.setViewpoint(button.dataset.viewpoint));
}
getElement("controls").addEventListener("submit", (event) => event.preventDefault());
getElement("controls").addEventListener("input", ({ target }) => {
  if (target.name === "frame") selectFrame(target.selectedIndex);
  else if (target.name === "pose") updateViews();
  else if (target.name) updateOverlay();
});

const legendColours = [240, 185, 130, 75, 20].map((level) => `rgb(${data.colours.slice(3 * level, 3 * level + 3)})`);
getElement("legend").style.background = `linear-gradient(to right, ${legendColours})`;
if (overlay.width < 600) controls.size.value = 0.5;
if (cameras.length) selectCamera(0);
