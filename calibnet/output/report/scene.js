// The rig and one frame's cloud in 3D, each point with the colour of its pixel.

const UNCOLOURED = [52, 62, 76];
const VERDICT_COLOURS = { good: "#5fd68a", weak: "#ffc24d", failed: "#ff7d73", guess: "#8fc1ff" };
const OCCLUSION_CELL_COUNT = 160;
const OCCLUSION_RANGE_RATIO = 1.25;
const MAX_SAMPLED_WIDTH_PX = 1024;
const NEAR_PLANE_M = 0.02;
/** Keeps dark surfaces visible against the dark background. */
const BRIGHTENED_LEVELS = new Uint8Array(256).map((_, level) => 255 * (level / 255) ** 0.65);

/** Return an image's pixels, at a size that suffices for colouring. */
async function readPixels(image) {
  await image.decode();
  const canvas = document.createElement("canvas");
  canvas.width = Math.min(image.naturalWidth, MAX_SAMPLED_WIDTH_PX);
  canvas.height = Math.ceil(canvas.width * image.naturalHeight / image.naturalWidth);
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  return context.getImageData(0, 0, canvas.width, canvas.height);
}

/** Return the points with RGBA colours. Alpha is 0 for a point that the camera does not see. */
function colourPoints(xyz, pixels, lens, pose) {
  const projections = projectPoints(xyz, lens, pose);
  const cellsPerPixel = OCCLUSION_CELL_COUNT / Math.max(lens.width, lens.height);
  const nearestRanges = new Float32Array(OCCLUSION_CELL_COUNT ** 2).fill(Infinity);
  const getCell = (offset) =>
    Math.floor((projections[offset + 1] + 0.5) * cellsPerPixel) * OCCLUSION_CELL_COUNT
    + Math.floor((projections[offset] + 0.5) * cellsPerPixel);
  for (let offset = 0; offset < xyz.length; offset += 3) {
    const range = projections[offset + 2];
    if (range < nearestRanges[getCell(offset)]) nearestRanges[getCell(offset)] = range;
  }
  const colours = new Uint8Array(xyz.length / 3 * 4);
  for (let offset = 0; offset < xyz.length; offset += 3) {
    if (!(projections[offset + 2] < OCCLUSION_RANGE_RATIO * nearestRanges[getCell(offset)])) continue;
    const column = Math.floor((projections[offset] + 0.5) / lens.width * pixels.width);
    const row = Math.floor((projections[offset + 1] + 0.5) / lens.height * pixels.height);
    for (let channel = 0; channel < 4; channel++) {
      colours[offset / 3 * 4 + channel] = BRIGHTENED_LEVELS[pixels.data[4 * (row * pixels.width + column) + channel]];
    }
  }
  return { xyz, colours };
}

/** Return axes along the LiDAR's that are nearest to the first camera's heading and the cameras' up. */
function findUprightFrame(cameraPoses) {
  const candidates = [0, 1, 2].flatMap((axis) => [1, -1].map((sign) => [0, 1, 2].map((i) => (i === axis) * sign)));
  const findNearest = (vectors, axes) => {
    const scores = axes.map((axis) => vectors.reduce((sum, vector) => sum + computeDot(vector, axis), 0));
    return axes[scores.indexOf(Math.max(...scores))];
  };
  const up = findNearest([[0, 0, 0.5], ...cameraPoses.map((pose) => getColumn(pose, 2))], candidates);
  const horizontalAxes = candidates.filter((axis) => computeDot(axis, up) === 0);
  const forward = findNearest(cameraPoses.slice(0, 1).map((pose) => getColumn(pose, 0)), horizontalAxes);
  const left = [0, 1, 2].map((i) => up[(i + 1) % 3] * forward[(i + 2) % 3] - up[(i + 2) % 3] * forward[(i + 1) % 3]);
  return [0, 1, 2].map((i) => [forward[i], left[i], up[i], 0]);
}

function computeMedian(values) {
  return values.toSorted((first, second) => first - second)[values.length >> 1];
}

class SceneView extends InteractiveCanvas {
  clouds = [];
  /** Each has name, verdict, pose, and for a camera the image's aspect ratio. */
  sensors = [];

  constructor(canvas, uprightFrame) {
    super(canvas);
    this.uprightFrame = uprightFrame;
  }

  show(sensors, clouds) {
    Object.assign(this, { sensors, clouds });
    this.requestDraw();
  }

  /** `preset` is cloud, rig or top. */
  setViewpoint(preset) {
    const positions = [[0, 0, 0], ...this.sensors.map((sensor) => getColumn(sensor.pose, 3))];
    this.target = [0, 1, 2].map((axis) => positions.reduce((sum, p) => sum + p[axis], 0) / positions.length);
    const radiusM = Math.max(0.2, ...positions.map((p) => Math.hypot(...p.map((v, i) => v - this.target[i]))));
    const samples = this.clouds.flatMap(({ xyz, colours }) =>
      Array.from({ length: 200 }, (_, step) => Math.floor(step * xyz.length / 600))
        .filter((index) => colours[4 * index + 3])
        .map((index) => [...xyz.subarray(3 * index, 3 * index + 3)]));
    const rangeM = Math.max(computeMedian(samples.map((point) => Math.hypot(...point))) ?? 10, 2 * radiusM);
    if (preset !== "rig" && samples.length) {
      this.target = this.target.map((value, axis) => (value + computeMedian(samples.map((point) => point[axis]))) / 2);
    }
    [this.yawDeg, this.pitchDeg, this.distanceM] = {
      cloud: [0, 22, 1.3 * rangeM],
      rig: [25, 40, 4 * radiusM],
      top: [0, 90, 5 * rangeM],
    }[preset];
    this.requestDraw();
  }

  /** The wheel scrolls the page until the canvas is clicked. */
  acceptsWheel() {
    return document.activeElement === this.canvas;
  }

  get focalPx() {
    return Math.min(this.width, this.height);
  }

  getEyePose() {
    const orientation = composePoses(this.uprightFrame, buildPose([0, 0, 0], [0, this.pitchDeg, this.yawDeg]));
    return orientation.map((row, axis) => [...row.slice(0, 3), this.target[axis] - this.distanceM * row[0]]);
  }

  drag(dx, dy, isSecondary) {
    if (isSecondary) {
      const metresPerPixel = this.distanceM / this.focalPx;
      this.target = transformPoint(this.getEyePose(), [this.distanceM, dx * metresPerPixel, dy * metresPerPixel]);
    } else {
      this.yawDeg -= 0.3 * dx;
      this.pitchDeg = clampValue(this.pitchDeg + 0.3 * dy, -90, 90);
    }
    this.requestDraw();
  }

  zoomBy(factor) {
    this.distanceM = clampValue(this.distanceM / factor, 0.2, 500);
    this.requestDraw();
    return true;
  }

  draw(context) {
    if (!this.target) return;
    const { width, height, focalPx } = this;
    const intrinsics = [focalPx, focalPx, width / 2, height / 2];
    const lens = { model: "pinhole", width, height, intrinsics, maxAngleRad: 1.5 };
    const eyePose = this.getEyePose();
    for (const { xyz, colours } of this.clouds) {
      const projections = projectPoints(xyz, lens, eyePose);
      for (let index = 0; index < xyz.length / 3; index++) {
        const x = projections[3 * index], y = projections[3 * index + 1], range = projections[3 * index + 2];
        if (Number.isNaN(range)) continue;
        // Cameras share points, so one without a colour goes behind all that have one.
        if (!colours[4 * index + 3]) this.layer.addPoint(x, y, 1e30, 1, UNCOLOURED, 0);
        else this.layer.addPoint(x, y, range, clampValue(0.09 * focalPx / range, 2, 4), colours, 4 * index);
      }
    }
    this.layer.paint(context);
    this.#drawRig(context, invertPose(eyePose));
  }

  #drawRig(context, eyeFromLidar) {
    const sizeM = 0.055 * this.distanceM;
    const projectPoint = (pose, point) => {
      const [depth, left, up] = transformPoint(eyeFromLidar, transformPoint(pose, point.map((v) => v * sizeM)));
      const scale = depth > NEAR_PLANE_M ? this.focalPx / depth : NaN;
      return [this.width / 2 - left * scale, this.height / 2 - up * scale];
    };
    const drawPath = (pose, points, colour) => {
      context.strokeStyle = colour;
      context.beginPath();
      for (const point of points) context.lineTo(...projectPoint(pose, point));
      context.stroke();
    };
    const labels = [];
    Object.assign(context, { lineWidth: 1.5, lineJoin: "round", font: "13px system-ui", textAlign: "center" });
    for (const { name, verdict, pose, aspect } of [{ name: "LiDAR", pose: IDENTITY_POSE }, ...this.sensors]) {
      const colour = VERDICT_COLOURS[verdict] ?? "white";
      if (aspect) {
        const corners = [[1, 1], [-1, 1], [-1, -1], [1, -1]].map(([y, z]) => [1, 0.5 * y, 0.5 * z / aspect]);
        corners.forEach((corner, index) => drawPath(pose, [[0, 0, 0], corner, corners[(index + 1) % 4]], colour));
        drawPath(pose, [corners[0], [1, 0, 0.5 / aspect + 0.2], corners[1]], colour);
      } else {
        ["#ff5a52", "#4ade80", "#5b9dff"].forEach((axisColour, axis) =>
          drawPath(pose, [[0, 0, 0], getColumn(IDENTITY_POSE, axis)], axisColour));
      }
      labels.push([name, colour, ...projectPoint(pose, aspect ? [1.9, 0, 0] : [0, 0, 1.15])]);
    }
    const boxes = [];
    Object.assign(context, { lineWidth: 4, strokeStyle: "#11161c" });
    for (const [name, colour, x, y] of labels) {
      const halfWidth = Math.min(context.measureText(name).width, 200) / 2;
      if (boxes.some((box) => Math.abs(box.x - x) < box.halfWidth + halfWidth && Math.abs(box.y - y) < 14)) continue;
      boxes.push({ x, y, halfWidth });
      context.fillStyle = colour;
      context.strokeText(name, x, y, 200);
      context.fillText(name, x, y, 200);
    }
  }
}
